-- Counts a call if this window's count and the last one's share leave room. ARGV is the limit, the
-- period in microseconds, and the TTL. Returns whether it passed, and what remains.
local time = redis.call('TIME')
local now, period = time[1] * 1000000 + time[2], tonumber(ARGV[2])
local start, count, last = now - now % period, 0, 0
local stored = redis.call('GET', KEYS[1])
if stored then
  local stored_start, stored_count, stored_last = struct.unpack('<ddd', stored)
  if stored_start == start then
    count, last = stored_count, stored_last
  elseif stored_start == start - period then
    last = stored_count
  end
end
local remaining = ARGV[1] - count - last * (start + period - now) / period - 1
if remaining < 0 then return {0, 0} end
redis.call('SET', KEYS[1], struct.pack('<ddd', start, count + 1, last), 'PX', ARGV[3])
return {1, remaining}
