-- A bucket's one sliding log, outside the general script. All of a script's charges fall at one
-- instant, so it drops the records that have aged out and writes one at most.
--
-- `head` is the start of the value, and `size` its length up to the records.

local open_log
do
  -- The ring that is being opened, and the part of its value that was read last.
  local name, offset, first, slots, chunk, chunk_at

  -- A damaged ring gives a record that no sound one has.
  local function stored_record(_, index)
    local from = offset + (first + index) % slots * RECORD_SIZE
    if from < chunk_at or from + RECORD_SIZE > chunk_at + #chunk then
      local last = string.format('%d', from + 16 * RECORD_SIZE - 1)
      chunk, chunk_at = call('GETRANGE', name, string.format('%d', from), last), from
      if #chunk < RECORD_SIZE then return 2 ^ 53, 0 end
    end
    return read('<I7I7', chunk, from - chunk_at + 1)
  end

  -- The log's `used`, `extra`, `first`, `count` and `slots` as of now, or nothing if it is not sound.
  -- For a long log it also gives the reply: a mark, and the value with only the last record that aged
  -- out, the oldest that has not, and the newest.
  function open_log(key, head, ring_at, size, period, expires, used, extra)
    local count
    first, count, slots = read('<I4I4I4', head, ring_at)
    local is_long = size + slots * RECORD_SIZE > SMALL
    local head_size = is_long and SMALL + 1 or size + slots * RECORD_SIZE
    if count > slots or slots > 2 ^ 20 or #head ~= head_size then return end
    name, offset, chunk, chunk_at = key, size, head, 0

    local aged, total, records = count, used + extra, ''
    if expires > now then
      aged = partition_point(stored_record, nil, 0, count, true, now - period + 1)
      if aged == count then return end
      if aged > 0 then
        local aged_at
        aged_at, extra = stored_record(nil, aged - 1)
        if extra > total then return end
        if is_long then records = pack('<I7I7', aged_at, extra) end
      end
      if is_long then
        local oldest_at, oldest_total = stored_record(nil, aged)
        if oldest_at > now then return end
        local format = aged + 1 < count and '<I7I7I7I7' or '<I7I7'
        records = records .. pack(format, oldest_at, oldest_total, expires - period, total)
      end
    else
      total, extra = 0, 0
    end
    local given = #records / RECORD_SIZE
    local reply = is_long and '\3' .. sub(head, 1, ring_at - 1) .. pack('<I4I4I4', 0, given, given)
      .. (size < ring_at + 12 and '' or sub(head, ring_at + 12, size)) .. records
    return total - extra, extra, slots > 0 and (first + aged) % slots or 0, count - aged, slots, reply
  end
end

-- The whole of a long log, for the wait of a call that it refuses. Nothing if it is too long for that.
local function whole_log(key, size, slots)
  local value = size + slots * RECORD_SIZE <= RECALLED and call('GET', key)
  return value and #value == size + slots * RECORD_SIZE and value
end

-- Writes the entries and any `newest` record into a ring that keeps its layout.
local function write_in_place(key, entries, slots, last, newest)
  call('SETRANGE', key, '0', entries)
  if newest then call('SETRANGE', key, string.format('%d', #entries + last % slots * RECORD_SIZE), newest) end
end

-- The value with its ring laid out anew, and as many empty slots again to grow into.
local function with_new_ring(key, head, entries, first, count, slots, newest)
  local value = #head > SMALL and call('GET', key) or head
  local kept = ring_records(value, #entries, slots, first, newest and count - 1 or count)
  return entries .. kept .. (newest or '') .. string.rep('\0\0\0\0\0\0\0\0\0\0\0\0\0\0', count)
end
