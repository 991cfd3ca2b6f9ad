-- Every script starts with this. script.rs puts them together from the files of these folders.
--
-- A script only changes state. It returns each bucket as it was, and the time, and the caller works
-- out every answer from those. ARGV[1] is its plan, and ARGV[2] the time of any manual clock.

local GREEDY, INTERVAL, LEAKY, FIXED, CALENDAR, COUNTER, LOG = 1, 2, 3, 4, 5, 6, 7
local HORIZON = 8800000000000000

local pack, read, call = struct.pack, struct.unpack, redis.call
local plan, now = ARGV[1], ARGV[2] and tonumber(ARGV[2])
local on_redis_clock = not now
if on_redis_clock then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

-- The TTL for a bucket that matters until `life`, or nothing if the one will do that it got when it was
-- written at `old_at` to last until `old_life`. A TTL is rounded up, by a second or at most a quarter, so
-- that most writes to a busy key can leave it alone. `at` is the time of this write, if not now.
local function new_ttl(life, old_life, old_at, at)
  local step, length = 1000000, life - (at or now)
  while step * 16 <= length do step = step * 4 end
  local start = life - life % step
  if old_life and old_life >= start and (step == 1000000 or step * 4 <= old_life - old_at) then return end
  -- Formatted here, because some versions of Redis would send a round number as 1e+08. A manual clock
  -- may stand still while Redis's own runs on, so it gets an hour to spare.
  return string.format('%d', (start + step - now) / 1000 + (on_redis_clock and 1000 or 3600000))
end
