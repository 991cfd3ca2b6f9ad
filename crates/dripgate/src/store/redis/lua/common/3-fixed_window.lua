-- algorithm/fixed_window.rs

-- `used` and `extra` at `at`, once the window that ends at `extra` is over. A calendar's `start` and
-- `finish` come from the caller.
local function next_window(period, used, since, at, start, finish)
  start = start or at - at % period
  return since >= start and used or 0, finish or start + period
end
