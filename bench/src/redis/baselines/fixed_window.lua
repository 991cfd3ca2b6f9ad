-- Counts a call in a window that starts with its first call. ARGV[1] is the period in milliseconds.
-- Returns the count and the milliseconds that are left.
local count = redis.call('INCR', KEYS[1])
if count == 1 then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
return {count, redis.call('PTTL', KEYS[1])}
