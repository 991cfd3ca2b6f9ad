-- The commonest work: takes of one cost, or one refund, for each key, under policies that have no
-- options. A key is charged once for all its calls. uniform.rs writes the plan.
--
-- The reply is that of a short script, in which only a key's mark says that its runs were left.

local ONCE, REFUND = 0, 2
local names, found = KEYS, KEYS[2] and call('MGET', unpack(KEYS))
local value = not found and redis.pcall('GET', names[1])
-- Groups are charged as if every call passed, and their writes wait. If some keys have `rooms` for fewer
-- calls, a second pass leaves out those that are `refused`.
local writes, ttls, rooms, refused

repeat
  local cursor, last_key = 1, 0
  local work, waits, size, cost, first_limit, first_tag, tag, kind, capacity, tokens, period, next_limit
  for key = 1, #names do
    if key > last_key then
      -- A limit starts with the tag that its entry starts with. The first has the header too.
      first_limit, work, waits, last_key, size, cost, cursor, first_tag, kind, capacity, tokens, period, next_limit =
        cursor + 13, read('<BBI2I2I5I2c35BI5I5I6', plan, cursor)
      tag, waits = first_tag, waits == 1
      if waits and not writes then writes, ttls = {}, {} end
    end
    local times, paid_at, from = 1, 0, 1
    if work == REFUND then
      cost, paid_at, cursor = read('<I5I7', plan, cursor)
    elseif work ~= ONCE then
      times, cursor = read('<I2', plan, cursor)
    end
    if found then value = found[key] end
    if refused then
      value = value ~= '\0' and value
      -- A key that lost no call keeps its write, so none of its limits is read again.
      if refused[key] then times = times - refused[key] else from = size end
    elseif waits and not value then
      -- MGET takes a key of another type for a missing one, and EXISTS is not a permission that users grant.
      value = redis.pcall('STRLEN', names[key]) ~= 0 and ''
    end

    -- `written` is the new value after its first tag.
    local fits, wanted, written, life, old_life, old_at = not value or #value == size, times, nil, now, 0, now
    while fits and from < size do
      if from > 1 then
        tag, kind, capacity, tokens, period, next_limit = read('<c24BI5I5I6', plan, next_limit)
      elseif tag ~= first_tag then
        tag, kind, capacity, tokens, period, next_limit = read('<c35BI5I5I6', plan, first_limit)
      end
      local since, used, extra, room = now, 0, 0
      if value then
        local stored_tag, expires
        stored_tag, expires, since, used, extra = read(from == 1 and '<c35I7I7I7I7' or '<c24I7I7I7I7', value, from)
        fits = stored_tag == tag and since <= now
        if expires > old_life then old_life, old_at = expires, since end
        if expires <= now or not fits then since, used, extra = now, 0, 0 end
      end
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

      if paid_at == 0 and times > 0 and room < times * cost then
        -- Fewer of the calls pass, so the limits before this one are charged anew.
        times, from, written, life = room < cost and 0 or (room - room % cost) / cost, 1, nil, now
      else
        if paid_at > 0 then
          used, extra = refund(kind, capacity, tokens, period, used, extra, now, cost, paid_at - 1)
        else
          used = used + times * cost
        end
        local full_at = now
        if kind == COUNTER then
          if used + extra > 0 then full_at = counter_ready_at(period, used, extra, now, 0) end
        elseif used > 0 then
          full_at = kind == FIXED and extra or now + time_to_drain(false, tokens, period, used, extra)
          if full_at > HORIZON then full_at = HORIZON end
        end
        if full_at > life then life = full_at end
        local usage = times > 0 and pack('<I7I7I7I7', full_at, now, used, extra)
        from, written = from + #tag + 28, usage and written and written .. tag .. usage or usage
      end
    end

    if waits and (times < wanted or not fits) then
      rooms = rooms or {}
      rooms[key] = fits and times or 0
    end

    local mark = not value and '\0'
    if not fits then
      mark = '\1'
    elseif written then
      local has_ttl = value and on_redis_clock
      local ttl = not (has_ttl and life <= old_life) and new_ttl(life, has_ttl and old_life, old_at)
      if waits then
        writes[key] = ttl and first_tag .. written or written
        if ttl or refused then ttls[key] = ttl end
      elseif life <= now and not (keeps_full and value) then
        if value then call('DEL', names[key]) end
      elseif not ttl then
        call('SETRANGE', names[key], '35', written)
      elseif value then
        call('SET', names[key], first_tag .. written, 'PX', ttl)
      elseif not call('SET', names[key], first_tag .. written, 'PX', ttl, 'NX') then
        mark = '\2'
      end
    end
    if not found then return pack('<I7', now) .. (mark or value) end
    if mark then found[key] = mark end
  end

  -- Only a first pass in which some key lacked room is followed by another. The runs say which calls
  -- that one leaves out. They end the plan, in their order: how many calls each has, and its keys.
  refused = not refused and rooms and {}
  while refused and cursor < #plan do
    local times, count, first = read('<I2I2', plan, cursor)
    local passes = times
    cursor = first + 2 * count
    for at = first, cursor - 1, 2 do passes = math.min(passes, rooms[read('<I2', plan, at)] or passes) end
    for at = first, cursor - 1, 2 do
      local key = read('<I2', plan, at)
      if rooms[key] then rooms[key] = rooms[key] - passes end
      if passes < times then refused[key], writes[key] = (refused[key] or 0) + times - passes, false end
    end
  end
until not refused

for key = 1, writes and #names or 0 do
  local written, ttl = writes[key], ttls[key]
  if written and ttl then
    call('SET', names[key], written, 'PX', ttl)
  elseif written then
    call('SETRANGE', names[key], '35', written)
  end
end
-- Redis hashes every string that a script makes, so the reply is made once.
found[0] = pack('<I7', now)
return table.concat(found, '', 0)
