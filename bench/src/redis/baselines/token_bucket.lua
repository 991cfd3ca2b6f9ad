-- Takes `cost` tokens from every limit, or from none. Each limit has a key of its own, and two
-- arguments: its capacity and its tokens per microsecond. Returns whether the call passed, the
-- tokens that remain, and the microseconds to wait.
-- luacheck: read globals cost
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

local balances, remaining, wait = {}, math.huge, 0
for i = 1, #KEYS do
  local capacity, rate = tonumber(ARGV[2 * i - 1]), tonumber(ARGV[2 * i])
  local balance = capacity
  local stored = redis.call('GET', KEYS[i])
  if stored then
    local tokens, updated = struct.unpack('<dd', stored)
    balance = math.min(capacity, tokens + (now - updated) * rate)
  end
  balances[i] = balance
  if balance < remaining then remaining = balance end
  if balance < cost then wait = math.max(wait, (cost - balance) / rate) end
end
if remaining < cost then return {0, 0, wait} end

for i = 1, #KEYS do
  local balance = balances[i] - cost
  local until_full = (ARGV[2 * i - 1] - balance) / ARGV[2 * i]
  local ttl = string.format('%d', until_full / 1000 + 10000)
  redis.call('SET', KEYS[i], struct.pack('<dd', balance, now), 'PX', ttl)
end
return {1, remaining - cost, 0}
