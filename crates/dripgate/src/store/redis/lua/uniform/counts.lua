-- The commonest work: one run of takes or one refund for each key, under one policy that has a single
-- limit with no options. On a Cluster that is nearly every call, and reading a short script's plan
-- would cost more than the decision. uniform.rs writes this one.
--
-- The reply is that of a short script, in which a key's run has the key's number.

local tag, kind, capacity, tokens, period, has_refunds, cost, cursor = read('<c35BI5I5I6BI5', plan, 8)
local found, skipped = KEYS[2] and call('MGET', unpack(KEYS)), ''
local value = not found and redis.pcall('GET', KEYS[1])

for key = 1, #KEYS do
  local times, paid_at = nil, 0
  if has_refunds == 1 then
    times, cost, paid_at, cursor = read('<BI5I7', plan, cursor)
  else
    times = plan:byte(cursor + key - 1)
  end
  if found then value = found[key] end
  local stored_tag, expires, since, used, extra = tag, 0, now, 0, 0
  if value then
    stored_tag = nil
    if #value == 63 then stored_tag, expires, since, used, extra = read('<c35I7I7I7I7', value) end
  end

  local mark = not value and '\0'
  if stored_tag ~= tag or since > now then
    mark, skipped = '\1', skipped .. pack('<I2', key)
  else
    if expires <= now then since, used, extra = now, 0, 0 end
    local room
    if kind <= LEAKY then
      used, extra = advance_tokens(false, tokens, period, used, extra, now - since)
      room = kind == GREEDY and capacity - used or used == 0 and cost or -1
    elseif kind == FIXED then
      if now >= extra then used, extra = next_window(period, used, since, now) end
      room = capacity - used
    else
      used, extra = advance_counter(period, used, extra, since, now)
      room = capacity - counter_load(period, used, extra, now)
    end

    if paid_at > 0 then
      used, extra = refund(kind, capacity, tokens, period, used, extra, now, cost, paid_at - 1)
    elseif room >= cost then
      used = used + (room < times * cost and room - room % cost or times * cost)
    end

    if paid_at > 0 or room >= cost then
      local life = now
      if kind == COUNTER then
        if used + extra > 0 then life = counter_ready_at(period, used, extra, now, 0) end
      elseif used > 0 then
        life = kind == FIXED and extra or now + time_to_drain(false, tokens, period, used, extra)
        if life > HORIZON then life = HORIZON end
      end
      local ttl = not (value and on_redis_clock and life <= expires)
        and new_ttl(life, value and on_redis_clock and expires, since)
      if life <= now then
        if value then call('DEL', KEYS[key]) end
      elseif not ttl then
        call('SETRANGE', KEYS[key], '35', pack('<I7I7I7I7', life, now, used, extra))
      elseif value then
        call('SET', KEYS[key], pack('<c35I7I7I7I7', tag, life, now, used, extra), 'PX', ttl)
      elseif not call('SET', KEYS[key], pack('<c35I7I7I7I7', tag, life, now, used, extra), 'PX', ttl, 'NX') then
        mark = '\2'
      end
    end
  end
  if not found then return pack('<I7c0c0', now, mark or value, skipped) end
  if mark then found[key] = mark end
end
return pack('<I7', now) .. table.concat(found) .. skipped
