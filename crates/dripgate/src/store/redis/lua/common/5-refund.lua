-- Refunds, for every algorithm but the log: algorithm/mod.rs.

local function fill_time(kind, capacity, tokens, period)
  if kind == INTERVAL then return math.ceil(capacity / tokens) * period end
  if kind > LEAKY then return kind == COUNTER and 2 * period or period end
  return (mul_div(capacity, period, tokens - 1, tokens))
end

-- `used` and `extra` with the newest `amount` taken back.
local function give_back(kind, used, extra, amount)
  if amount < used then return used - amount, extra end
  if kind == COUNTER then return 0, math.max(extra - (amount - used), 0) end
  return 0, (kind == GREEDY or kind == LEAKY) and 0 or extra
end

-- The same for a charge that was made at `paid_at`, if it still weighs on the limit.
local function refund(kind, capacity, tokens, period, used, extra, at, amount, paid_at, start)
  if kind <= LEAKY then
    if at >= paid_at + fill_time(kind, capacity, tokens, period) then return used, extra end
    return give_back(kind, used, extra, amount)
  end
  start = start or at - at % period
  if start <= paid_at and paid_at < (kind == COUNTER and start + period or extra) then
    used = math.max(used - amount, 0)
  elseif kind == COUNTER and start - period <= paid_at and paid_at < start then
    extra = math.max(extra - amount, 0)
  end
  return used, extra
end
