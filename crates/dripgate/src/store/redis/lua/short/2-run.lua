-- A run is one call, `times` over, and the plan has a visit for each of its buckets. A run on several
-- buckets first has a trial visit to each but one, to find how many of the calls pass everywhere.
--
-- Tables and functions cost more than the arithmetic, so this is one loop over plain variables.

local TAKE, FORGO, TRIAL, SURCHARGE, REFUND, CANCEL = 1, 3, 4, 5, 6, 7
-- What a visit adds to its verb.
local CONTINUES_RUN, SHARES_KEY = 8, 16

local run, most, is_skipped, skipped = 0, 0, false, ''
-- The values of the keys that several visits change, until all have.
local pending
-- The limits that have been read, if there are keys enough to make that pay, and the last of them.
local limits = KEYS[3] and {}
local limit_at, next_limit, tag, size, kind, has_options, capacity, tokens, period
local counts_calls, remembers, initial_used, start, finish, linger, grace, ban

while cursor < #plan do
  local key, policy, verb, times, cost, paid_at
  key, policy, verb, times, cost, cursor = read('<I2I3BI2I5', plan, cursor)
  local shares_key = verb > SHARES_KEY
  if shares_key then verb = verb - SHARES_KEY end
  if verb > CONTINUES_RUN then
    verb = verb - CONTINUES_RUN
  else
    run, most, is_skipped = run + 1, times, false
  end
  if verb == FORGO then most = 0 end
  if verb >= SURCHARGE then most = times end
  if verb >= REFUND then paid_at, cursor = read('<I7', plan, cursor) end

  if not found[key] then found[key] = MISSING end
  local earlier = pending and pending[key]
  local value, log = earlier and earlier[1] or found[key], nil
  local fits, is_new, was_banned, banned_until, lasts, old_life, old_at = true, false, false, 0, 0, 0, now
  local passes, written, life

  -- Charges `most` calls, and starts again if that turns out wrong.
  repeat
    local from, limit, is_final = 1, policy, true
    passes, written, life = times, '', now
    repeat
      if limit ~= limit_at then
        limit_at = limit
        local known = limits and limits[limit]
        if known then
          tag, size, kind, has_options, capacity, tokens, period, next_limit =
            known[1], known[2], known[3], known[4], known[5], known[6], known[7], known[8]
        else
          -- A limit in the plan starts with the tag that its entry starts with. The first has the header too.
          tag, size, kind, has_options, capacity, tokens, period, next_limit =
            read(from == 1 and '<c35I2BBI5I5I6' or '<c24I2BBI5I5I6', plan, limit)
          if limits then limits[limit] = { tag, size, kind, has_options, capacity, tokens, period, next_limit } end
        end
        if has_options == 1 then
          counts_calls, remembers, initial_used, start, finish, linger, grace, ban, next_limit =
            read('<BBI5I7I7I7I7I7', plan, next_limit)
          if kind ~= CALENDAR then start, finish = nil, nil end
        elseif linger ~= 0 or counts_calls + ban > 0 or start then
          counts_calls, remembers, initial_used, start, finish, linger, ban = 0, 0, 0, nil, nil, 0, 0
        end
      end

      local expires, since, used, extra = 0, now, 0, 0
      if value ~= MISSING then
        fits = #value == size or (#value > size and key > plain_keys)
        if not fits then break end
        local stored_tag
        stored_tag, expires, since, used, extra = read(from == 1 and '<c35I7I7I7I7' or '<c24I7I7I7I7', value, from)
        if stored_tag ~= tag and from == 1 then
          local stored_ban = read('<I7', value, 5)
          if stored_ban > now then was_banned, banned_until = true, stored_ban end
          stored_tag = stored_ban <= HORIZON and value:sub(1, 4) .. '\0\0\0\0\0\0\0' .. value:sub(12, 35)
        end
        fits = stored_tag == tag and since <= now
        if expires > old_life then old_life, old_at = expires, since end
      end
      if not fits or (start and (now < start or now >= finish)) then
        fits = false
        break
      end
      if expires <= now then since, used, extra, is_new = now, initial_used, 0, is_new or remembers == 1 end
      from = from + #tag + 28

      local amount, room = cost
      if counts_calls == 1 then amount = (verb < SURCHARGE or verb == CANCEL) and 1 or 0 end
      if kind <= LEAKY then
        used, extra = advance_tokens(kind == INTERVAL, tokens, period, used, extra, now - since)
        room = kind ~= LEAKY and capacity - used or used == 0 and amount or -1
      elseif kind <= CALENDAR then
        if now >= extra then used, extra = next_window(period, used, since, now, start, finish) end
        room = capacity - used
      elseif kind == COUNTER then
        used, extra = advance_counter(period, used, extra, since, now)
        room = capacity - counter_load(period, used, extra, now)
      else
        log = logs[key]
        if not log then
          log = { used = 0, extra = 0, first = 0, count = 0, slots = 0, reply = false, ring_at = from, newest = 0 }
          if value ~= MISSING then
            log.used, log.extra, log.first, log.count, log.slots, log.reply =
              open_log(KEYS[key], value, from, size, period, expires, used, extra)
          end
          logs[key], log.newest = log, expires - period
        end
        fits, from = log.used, from + 12
        if not fits then break end
        if not earlier then used, extra = log.used, log.extra end
        room = capacity - used
      end
      if verb < SURCHARGE and room < passes * amount then
        passes = room < amount and 0 or (room - room % amount) / amount
      end

      if verb ~= TRIAL then
        if paid_at then
          used, extra = refund(kind, capacity, tokens, period, used, extra, now, amount, paid_at, start)
        else
          used = used + most * amount
          if used > 2 ^ 51 then used = 2 ^ 51 end
        end
        local full_at = now
        if kind == COUNTER then
          if used + extra > 0 then full_at = counter_ready_at(period, used, extra, now, 0) end
        elseif used > 0 then
          full_at = kind <= LEAKY and now + time_to_drain(kind == INTERVAL, tokens, period, used, extra)
            or kind <= CALENDAR and extra
            or (used > log.used and now or log.newest) + period
          if full_at > HORIZON then full_at = HORIZON end
        end
        if linger > 0 then
          -- A limit that must be remembered lasts as long as anything in the bucket, and its grace.
          local needed = math.max(now + linger, banned_until, full_at)
          if needed > lasts then lasts, is_final = needed, is_final and written == '' end
          if remembers == 1 then full_at = math.min(lasts + grace, HORIZON) end
        end
        if full_at > life then life = full_at end
        written = written .. tag .. pack('<I7I7I7I7', full_at, now, used, extra)
        if kind == LOG then
          local count = used > log.used and (log.count == 0 or log.newest ~= now) and log.count + 1 or log.count
          local stays = log.reply and suits_ring(count, log.slots)
          written = written .. pack('<I4I4I4', stays and log.first or 0, count, stays and log.slots or 2 * count)
        end
      end
      limit = next_limit
    until from > size
    if not fits then break end

    if was_banned and verb < SURCHARGE then passes = 0 end
    if passes < most then most, lasts, is_final = passes, 0, verb == TRIAL end
    if ban > 0 and passes == most and most < times and banned_until == 0 and (verb == TAKE or verb == FORGO) then
      banned_until, is_final = math.min(now + ban, HORIZON), false
    end
  until is_final

  local lacks_records = fits and log and log.reply and passes < times and not log.whole
  if lacks_records then
    log.whole = whole_log(KEYS[key], size, log.slots)
    log.reply, lacks_records = log.whole or log.reply, not log.whole
  end
  if not is_skipped and (not fits or lacks_records) then is_skipped, skipped = true, skipped .. pack('<I2', run) end
  if not fits then found[key] = UNREAD end
  local has_changed = (paid_at and not is_new) or (not paid_at and (most > 0 or is_new))
  if verb ~= TRIAL and not is_skipped and (has_changed or (banned_until > 0 and not was_banned)) then
    if banned_until > 0 then
      written = written:sub(1, 4) .. pack('<I7', banned_until) .. written:sub(12)
      life = math.max(life, banned_until)
    end
    if earlier then
      earlier[1], earlier[2] = written, life
    elseif shares_key then
      pending = pending or {}
      pending[key] = { written, life, old_life, old_at }
    else
      save(key, written, life, old_life, old_at)
    end
  end
end

if pending then
  for key, change in pairs(pending) do save(key, unpack(change)) end
end
for key = plain_keys + 1, #found do
  if #found[key] > 1 then found[key] = logs[key].reply or found[key] end
end
return pack('<I7', now) .. (found[2] and table.concat(found) or found[1]) .. skipped
