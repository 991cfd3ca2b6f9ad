-- algorithm/sliding_counter.rs

-- `used` and `extra` at `at`.
local function advance_counter(period, used, extra, since, at)
  local start = at - at % period
  if since >= start then return used, extra end
  return 0, since >= start - period and used or 0
end

-- This window's use, plus the share of the last one's that is still within a period.
local function counter_load(period, used, extra, at)
  return used + mul_div(extra, period - at % period, period - 1, period)
end

-- The first instant at which the load is at most `most_used`. It is more now.
local function counter_ready_at(period, used, extra, at, most_used)
  local finish = at - at % period + period
  if used <= most_used then return finish - mul_div(most_used - used, period, 0, extra) end
  return finish + period - mul_div(most_used, period, 0, used)
end
