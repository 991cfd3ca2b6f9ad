-- algorithm/token_bucket.rs. A leaky bucket drains as a greedy one refills.

-- `used` and `extra` after `elapsed`.
local function advance_tokens(by_interval, tokens, period, used, extra, elapsed)
  local rate = by_interval and 1 or tokens
  local arrived, progress = 0, elapsed * rate + extra
  if progress >= period then arrived, progress = mul_div(elapsed, rate, extra, period) end
  if by_interval then arrived = arrived * tokens end
  if arrived < used then return used - arrived, progress end
  return 0, by_interval and progress or 0
end

-- How long until `missing` more tokens have arrived.
local function time_to_drain(by_interval, tokens, period, missing, extra)
  if by_interval then return math.floor((missing - 1) / tokens) * period + period - extra end
  return (mul_div(missing - 1, period, period - extra + tokens - 1, tokens))
end
