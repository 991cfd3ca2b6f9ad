-- The general script serves every operation on any value. general.rs writes its plan. Its functions are
-- named after their twins in algorithm/ and engine/.

local MAX_SIZE, MAX_USED, MAX_LOG = 1e12, 2 ^ 51, 100000
local RING, RECORD, RING_SIZE = '<I4I4I4', '<I7I7', 12
local floor, min, max = math.floor, math.min, math.max

-- algorithm/sliding_log.rs
--
-- A log is a view of a stored ring. Its records are numbered from low up to high. Those from
-- `changed` on are held here, and the others are read from the ring when they are needed.

local function new_log(ring)
  local count = ring and ring.count or 0
  return { ring = ring, low = 0, changed = count, high = count, at = {}, total = {} }
end

local function record(log, index)
  if index >= log.changed then return log.at[index], log.total[index] end
  local ring = log.ring
  local bytes = ring.seen[index]
  if not bytes then
    local from = ring.offset + (ring.first + index) % ring.slots * RECORD_SIZE
    local to = from + RECORD_SIZE
    bytes = to <= #ring.head and sub(ring.head, from + 1, to)
      or call('GETRANGE', ring.key, string.format('%d', from), string.format('%d', to - 1))
    ring.seen[index] = bytes
  end
  local at, total = read(RECORD, bytes)
  return at, total
end

local function put_record(log, index, at, total)
  log.at[index], log.total[index], log.changed = at, total, min(log.changed, index)
end

local function search(log, by_time, least)
  return partition_point(record, log, log.low, log.high, by_time, least)
end

local function total_before(usage, index)
  return index > usage.log.low and select(2, record(usage.log, index - 1)) or usage.extra
end

local function restart_if_unused(usage)
  if usage.used == 0 then usage.log.low, usage.extra = usage.log.high, 0 end
end

local function log_advance(spec, usage, at)
  local aged_out = search(usage.log, true, at - spec.period + 1)
  local extra = total_before(usage, aged_out)
  usage.used, usage.extra, usage.log.low = usage.extra + usage.used - extra, extra, aged_out
  restart_if_unused(usage)
end

local function log_ready_at(spec, usage, most_used)
  local index = search(usage.log, false, usage.extra + usage.used - most_used)
  return (index < usage.log.high and record(usage.log, index) or usage.at) + spec.period
end

local function log_charge(usage, amount)
  local log = usage.log
  if amount == 0 then return end
  usage.used = usage.used + min(amount, MAX_LOG)
  if log.high == log.low or record(log, log.high - 1) ~= usage.at then log.high = log.high + 1 end
  put_record(log, log.high - 1, usage.at, usage.extra + usage.used)
end

local function log_give_back(usage, amount)
  local log = usage.log
  usage.used = max(usage.used - amount, 0)
  local total = usage.extra + usage.used
  local kept = search(log, false, total)
  if kept < log.high then
    put_record(log, kept, (record(log, kept)), total)
    log.high = kept + 1
  end
  restart_if_unused(usage)
end

local function log_refund(usage, amount, paid_at)
  local log = usage.log
  local index = search(log, true, paid_at)
  if index == log.high or record(log, index) ~= paid_at then return end
  local held = select(2, record(log, index)) - total_before(usage, index)
  amount = min(amount, held)
  local removed = amount == held and 1 or 0
  for from = index + removed, log.high - 1 do
    local at, total = record(log, from)
    log.at[from - removed], log.total[from - removed] = at, total - amount
  end
  usage.used, log.changed, log.high = usage.used - amount, min(log.changed, index), log.high - removed
  restart_if_unused(usage)
end
