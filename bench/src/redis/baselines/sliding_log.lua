-- Adds a call to a sorted set if it has room. ARGV is the limit, the period in milliseconds, and a
-- unique member. Returns whether it passed, and what remains.
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now - ARGV[2] * 1000)
local remaining = ARGV[1] - redis.call('ZCARD', KEYS[1]) - 1
if remaining < 0 then return {0, 0} end
redis.call('ZADD', KEYS[1], now, ARGV[3])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return {1, remaining}
