-- A bucket's one sliding log. All of a script's charges fall at one instant, so it drops the records
-- that have aged out and writes one at most.

local ABRIDGED = '\3'
local MAX_SLOTS, CHUNK_SIZE = 2 ^ 20, 16 * RECORD_SIZE

local logs = {}
for key = plain_keys + 1, #KEYS do
  local head = redis.pcall('GETRANGE', KEYS[key], '0', '512')
  found[key] = head ~= '' and (head.err and UNREAD or head)
end

local function stored_record(log, index)
  local from = log.size + (log.first + index) % log.slots * RECORD_SIZE
  if from < log.chunk_at or from + RECORD_SIZE > log.chunk_at + #log.chunk then
    local last = string.format('%d', from + CHUNK_SIZE - 1)
    log.chunk, log.chunk_at = call('GETRANGE', log.key, string.format('%d', from), last), from
    if #log.chunk < RECORD_SIZE then
      log.is_damaged = true
      return HORIZON, 0
    end
  end
  return read(RECORD, log.chunk, from - log.chunk_at + 1)
end

-- The log as of now, or nothing if its ring is not sound. `size` is that of the value up to its records.
local function open_log(key, value, ring_at, size, period, expires, used, extra)
  local log = {
    key = KEYS[key], value = value, chunk = value, chunk_at = 0, ring_at = ring_at, size = size,
    first = 0, count = 0, slots = 0, used = 0, extra = 0, newest = expires - period, is_long = false,
  }
  if value == MISSING then return log end
  local first, count, slots = read(RING, value, ring_at)
  local length, records = size + slots * RECORD_SIZE, ''
  if count > slots or slots > MAX_SLOTS or #value ~= (length > SMALL and SMALL + 1 or length) then return end
  log.first, log.slots, log.is_long = first, slots, length > SMALL

  local aged = count
  if expires > now then
    aged = partition_point(stored_record, log, 0, count, true, now - period + 1)
    if aged == count then return end
    log.extra = extra
    if aged > 0 then
      local at, total = stored_record(log, aged - 1)
      log.extra, records = total, log.is_long and pack(RECORD, at, total)
    end
    log.used = used + extra - log.extra
    -- The caller needs the last record that aged out, the oldest that has not, and the newest.
    if log.is_long then
      records = records .. pack(RECORD, stored_record(log, aged))
      if aged + 1 < count then records = records .. pack(RECORD, log.newest, used + extra) end
    end
  end
  if log.is_long then
    local ring = pack(RING, 0, #records / RECORD_SIZE, #records / RECORD_SIZE)
    log.reply = ABRIDGED .. sub(value, 1, ring_at - 1) .. ring .. sub(value, ring_at + RING_SIZE, size) .. records
  end
  log.first, log.count = slots > 0 and (first + aged) % slots or 0, count - aged
  return not log.is_damaged and log.used >= 0 and log
end

-- A wait needs more records than a pass. False if only the general script can find them.
local function reply_whole(log)
  local length = log.size + log.slots * RECORD_SIZE
  if length <= RECALLED and not log.is_whole then
    local value = call('GET', log.key)
    if #value == length then log.reply, log.is_whole = value, true end
  end
  return log.is_whole
end

-- How many records the log has with `used` in use, and whether they stay where they are.
local function layout(log, used)
  local count = (used > log.used and (log.count == 0 or log.newest ~= now)) and log.count + 1 or log.count
  return count, log.is_long and suits_ring(count, log.slots)
end

local function pack_ring(log, used)
  local count, stays = layout(log, used)
  return stays and pack(RING, log.first, count, log.slots) or pack(RING, 0, count, 2 * count)
end

-- The whole value to store, or nothing if the ring has been written in place.
local function with_records(log, entries)
  local used, extra = read('<I7I7', entries, log.ring_at - 14)
  local count, stays = layout(log, used)
  local newest = used > log.used and pack(RECORD, now, extra + used)
  if stays then
    call('SETRANGE', log.key, '0', entries)
    local from = newest and log.size + (log.first + count - 1) % log.slots * RECORD_SIZE
    if newest then call('SETRANGE', log.key, string.format('%d', from), newest) end
    return
  end
  local value = log.is_long and call('GET', log.key) or log.value
  local kept = ring_records(value, log.size, log.slots, log.first, newest and count - 1 or count)
  return entries .. kept .. (newest or '') .. string.rep('\0', count * RECORD_SIZE)
end
