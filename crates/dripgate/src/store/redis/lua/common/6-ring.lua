-- The ring that holds a sliding log's records, each a time and the running total after it.

local RECORD_SIZE = 14
-- A value up to this size is read and written whole.
local SMALL = 512
-- After a refusal, one up to this size is returned whole, so that the caller can refuse any cost.
local RECALLED = 32768
local sub = string.sub

-- The first record from `low` up to `high` whose time, or else total, is at least `least`. The search
-- widens from the oldest record, because the answer is nearly always close to it.
local function partition_point(record, log, low, high, by_time, least)
  local reach = 1
  while low < high do
    local probe = (low + high - (low + high) % 2) / 2
    if low + reach - 1 < probe then probe = low + reach - 1 end
    local at, total = record(log, probe)
    if (by_time and at or total) < least then
      low, reach = probe + 1, reach * 2
    else
      high = probe
    end
  end
  return low
end

-- Whether `count` records may stay in a ring of `slots`. Otherwise it is laid out anew.
local function suits_ring(count, slots)
  return count <= slots and count * 8 >= slots - 8
end

-- The bytes of `count` records from the slot `first`, of the ring that follows `offset` in `value`.
local function ring_records(value, offset, slots, first, count)
  if count <= 0 then return '' end
  local start, wrapped = offset + first % slots * RECORD_SIZE, first % slots + count - slots
  if wrapped <= 0 then return sub(value, start + 1, start + count * RECORD_SIZE) end
  return sub(value, start + 1, offset + slots * RECORD_SIZE) .. sub(value, offset + 1, offset + wrapped * RECORD_SIZE)
end
