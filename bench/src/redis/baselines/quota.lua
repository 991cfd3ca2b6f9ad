-- Takes a token from a bucket and counts the call in a day's quota, or does neither. The second key
-- has the date in its name. ARGV is the bucket's capacity, its tokens per microsecond, and the quota.
local time = redis.call('TIME')
local now, capacity = time[1] * 1000000 + time[2], tonumber(ARGV[1])
local stored, balance = redis.call('MGET', KEYS[1], KEYS[2]), capacity
if stored[1] then
  local tokens, updated = struct.unpack('<dd', stored[1])
  balance = math.min(capacity, tokens + (now - updated) * ARGV[2])
end
local remaining = math.min(balance, ARGV[3] - (stored[2] or 0)) - 1
if remaining < 0 then return {0, 0} end
local ttl = string.format('%d', (capacity - balance + 1) / ARGV[2] / 1000 + 10000)
redis.call('SET', KEYS[1], struct.pack('<dd', balance - 1, now), 'PX', ttl)
if redis.call('INCR', KEYS[2]) == 1 then redis.call('EXPIRE', KEYS[2], '90000') end
return {1, remaining}
