-- Every script starts with this. script.rs puts them together from the files of these folders.
--
-- A script only changes state. It returns each bucket as it was, and the time, and the caller works
-- out every answer from those. ARGV[1] is its plan, which starts with a manual clock's time.

local GREEDY, INTERVAL, LEAKY, FIXED, CALENDAR, COUNTER, LOG = 1, 2, 3, 4, 5, 6, 7
local HORIZON = 8800000000000000

local pack, read, call = struct.pack, struct.unpack, redis.call
local plan = ARGV[1]
local now, plain_keys, cursor = read('<I7I2I3', plan)
local on_redis_clock = now == 0
if on_redis_clock then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
else
  now = now - 1
end

-- Until when Redis keeps a bucket that was written at `at` and matters until `life`. It is rounded
-- up, by a second or at most a quarter, so that most writes to a busy key can leave its TTL alone.
local function kept_until(life, at)
  local step = 1000000
  while step * 16 <= life - at do step = step * 4 end
  return life - life % step + step
end

-- Formatted here, because some versions of Redis would send a round number as 1e+08. A manual clock
-- may stand still while Redis's own runs on, so it gets an hour to spare.
local function ttl_until(instant)
  return string.format('%d', (instant - now) / 1000 + (on_redis_clock and 1000 or 3600000))
end
