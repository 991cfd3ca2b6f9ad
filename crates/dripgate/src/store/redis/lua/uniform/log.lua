-- As counts.lua, for sliding logs, with no groups and no refunds.

local ONCE, SIZE, RING_AT = 0, 75, 64
local found, cursor, last_key = KEYS[2] and { [0] = pack('<I7', now) }, 1, 0
local work, cost, tag, capacity, period

for key = 1, #KEYS do
  if key > last_key then
    work, last_key, cost, cursor, tag, capacity, period = read('<BxI2xxI5I2c35xI5xxxxxI6', plan, cursor)
  end
  local name, times = KEYS[key], 1
  if work ~= ONCE then times, cursor = read('<I2', plan, cursor) end
  local head = redis.pcall('GETRANGE', name, '0', '512')
  local reply, expires, since, used, extra, first, count, slots = '\0', 0, now, 0, 0, 0, 0, 0
  if head ~= '' then
    local stored_tag
    if #head >= SIZE then stored_tag, expires, since, used, extra = read('<c35I7I7I7I7', head) end
    reply = nil
    if stored_tag == tag and since <= now then
      used, extra, first, count, slots, reply = open_log(name, head, RING_AT, SIZE, period, expires, used, extra)
      if used and not reply then
        reply = head
      elseif used and capacity - used < times * cost then
        reply = whole_log(name, SIZE, slots)
      end
    end
  end

  if not reply then
    reply = '\1'
  elseif capacity - used >= cost then
    local room, life, newest = capacity - used, used > 0 and expires or now, nil
    if cost > 0 then
      if expires - period ~= now or count == 0 then count = count + 1 end
      used, life = used + (room < times * cost and room - room % cost or times * cost), now + period
      newest = pack('<I7I7', now, extra + used)
    end
    local ttl = new_ttl(life, head ~= '' and on_redis_clock and expires, since)
    if life <= now and not (keeps_full and head ~= '') then
      if head ~= '' then call('DEL', name) end
    elseif #head > SMALL and suits_ring(count, slots) then
      local entries = pack('<c35I7I7I7I7I4I4I4', tag, life, now, used, extra, first, count, slots)
      write_in_place(name, entries, slots, first + count - 1, newest)
      if ttl then call('PEXPIRE', name, ttl) end
    else
      local entries = tag .. pack('<I7I7I7I7I4I4I4', life, now, used, extra, 0, count, 2 * count)
      local value = with_new_ring(name, head, entries, first, count, slots, newest)
      if not ttl then
        call('SET', name, value, 'KEEPTTL')
      elseif not call('SET', name, value, 'PX', ttl, head == '' and 'NX' or 'XX') then
        reply = '\2'
      end
    end
  end
  if not found then return pack('<I7', now) .. reply end
  found[key] = reply
end
return table.concat(found, '', 0)
