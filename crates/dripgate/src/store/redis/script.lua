-- Applies a batch of operations to the buckets in KEYS. It only changes state: it returns each
-- bucket as it was, then the time, and the caller works out every answer from those.
--
-- ARGV[1] is the plan and the rest are policies; plan.rs writes both. Functions are named after
-- their twins in algorithm/ and engine/.
--
-- Redis creates every function anew on each call. So the commonest work comes first, and
-- returns before the rest is defined.

local GREEDY, INTERVAL, LEAKY, FIXED, CALENDAR, COUNTER, LOG = 1, 2, 3, 4, 5, 6, 7
local HORIZON = 8800000000000000

local pack, read, call = struct.pack, struct.unpack, redis.call
local plan = ARGV[1]
local now, plain_keys, cursor = read('<I7I2', plan)
local on_redis_clock, margin_ms = now == 0, 1000
if on_redis_clock then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
else
  -- A manual clock, plus one. It may stand still while Redis's own runs on.
  now, margin_ms = now - 1, 3600000
end

-- (a * b + plus) / divisor and its remainder, for a divisor below 2^45. Numbers are exact to 2^53,
-- so a larger product is divided seven bits at a time. A larger quotient is past the horizon.
local function mul_div(a, b, plus, divisor)
  local wide, quotient = a * b + plus, 0
  if wide >= 2 ^ 53 then
    local part, rest = b % divisor, 0
    for shift = 49, 0, -7 do
      wide = rest * 128 + math.floor(a / 2 ^ shift) % 128 * part
      rest = wide % divisor
      quotient = quotient * 128 + (wide - rest) / divisor
    end
    wide, quotient = rest + plus, quotient + (b - part) / divisor * a
  end
  local rest = wide % divisor
  return quotient + (wide - rest) / divisor, rest
end

-- Until when Redis keeps a bucket that was written at `at` and matters until `life`. It is rounded
-- up, by a second or at most a quarter, so that most writes to a busy key can leave its TTL alone.
local function kept_until(life, at)
  local step = 1000000
  while step * 16 <= life - at do step = step * 4 end
  return life - life % step + step
end

-- The plain case: a run of equal takes from greedy buckets that the same policy wrote last. It makes
-- no tables, which cost more than the arithmetic.
--
-- A policy is laid out like the value that it writes, so the same formats read both. Each limit has a
-- tag, and the first tag includes the header. In a policy, capacity, period and tokens follow it; in
-- a value, expires, at, used and extra.

local replies, deferred
if plain_keys == 1 then
  replies = { redis.pcall('GET', KEYS[1]), now }
else
  replies = plain_keys > 0 and call('MGET', unpack(KEYS, 1, plain_keys)) or {}
end
do
  local read_number, read_from, tag, capacity, period, tokens, _, after
  for key = 1, plain_keys do
    local number, size, cost, times, bans
    number, size, cost, times, bans, cursor = read('<I2I2I7I2B', plan, cursor)
    local value, at, granted = replies[key], now, times
    local fits = not value or #value == size
    local from, written, life, old_life, old_at = 1, nil, 0, 0, 0

    while fits and from < size do
      local format = from == 1 and '<c35I7I7I7I7' or '<c24I7I7I7I7'
      if number ~= read_number or from ~= read_from then
        read_number, read_from = number, from
        tag, capacity, period, tokens, _, after = read(format, ARGV[number], from)
      end
      local used, extra = 0, 0
      if value then
        local stored_tag, expires, stored_at, stored_used, progress = read(format, value, from)
        fits = stored_tag == tag
        if stored_at > old_at then old_at = stored_at end
        if stored_at > at then at = stored_at end
        if expires > old_life then old_life = expires end
        if fits and expires > at then
          local arrived, fraction = mul_div(at - stored_at, tokens, progress, period)
          if arrived < stored_used then used, extra = stored_used - arrived, fraction end
        end
      end

      local room = capacity - used
      if not fits then
        break
      elseif granted == 0 or room < cost then
        -- None passes. The other tags are still read, since a changed limit is written even then.
        granted, from = 0, after
      elseif room < granted * cost then
        -- Fewer of the calls pass, so the limits before this one are charged anew.
        granted, from, written, life = (room - room % cost) / cost, 1, nil, 0
      else
        used = used + granted * cost
        local full_at = at + mul_div(used - 1, period, period - extra + tokens - 1, tokens)
        if full_at > HORIZON then full_at = HORIZON end
        if full_at > life then life = full_at end
        local entry = pack(format, tag, full_at, at, used, extra)
        from, written = after, written and written .. entry or entry
      end
    end

    if not fits or (granted < times and bans == 1) then
      deferred = deferred or {}
      deferred[#deferred + 1] = { key = key, policy = number, cost = cost, times = times }
    elseif granted > 0 then
      life = kept_until(life, at)
      if value and on_redis_clock and life <= kept_until(old_life, old_at) then
        call('SET', KEYS[key], written, 'KEEPTTL')
      else
        -- Formatted here, because some versions of Redis would send a round number as 1e+08.
        local ttl = string.format('%d', (life - now) / 1000 + margin_ms)
        -- MGET takes a key of another type for a missing one, and NX finds that out.
        if not call('SET', KEYS[key], written, 'PX', ttl, value and 'XX' or 'NX') then
          replies[key] = ''
        end
      end
    end
  end
end

replies[#KEYS + 1] = now
if plain_keys == #KEYS and not deferred then return replies end

local ESTIMATE, TAKE, TAKE_UP_TO, TURN, QUEUE, FORGO_TAKE, FORGO_QUEUE = 1, 2, 3, 4, 5, 6, 7
local ADD, SURCHARGE, REFUND, CANCEL, HOLD_OFF, RESET, REPAY, WITHDRAW = 8, 9, 10, 11, 12, 13, 14, 15
local INSPECT = 16
local GRACE, LEASE = 50000, 1000000
local MAX_SIZE, MAX_USED, MAX_LOG, MAX_ENTRIES = 1e12, 2 ^ 51, 100000, 255
local MAGIC_AND_VERSION = '\215g\1'
local HEADER, ENTRY, NOTES = '<c3BI7', '<BBI6I5I5I6I7I7I7I7', '<i7I7I7'
local RING, RECORD = '<I4I4I4', '<I7I7'
local HEADER_SIZE, ENTRY_SIZE, NOTES_SIZE, RING_SIZE, RECORD_SIZE = 11, 52, 21, 12, 14
local STARTS_LOW, HAS_NOTES = 1, 2
-- A value up to this size is read and written whole, even if it holds a log.
local SMALL = 512
-- After a refusal, one up to this size is returned whole, so that the caller can refuse any cost.
local RECALLED = 32768
local floor, min, max, sub = math.floor, math.min, math.max, string.sub

-- sliding_log.rs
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

-- The first record whose time (field 1) or total (field 2) is at least `least`. The search widens
-- from the oldest record, because the answer is nearly always close to it.
local function partition_point(log, field, least)
  local low, high, reach = log.low, log.high, 1
  while low < high do
    local probe = min(low + reach - 1, floor((low + high) / 2))
    if select(field, record(log, probe)) < least then
      low, reach = probe + 1, reach * 2
    else
      high = probe
    end
  end
  return low
end

local function total_before(usage, index)
  return index > usage.log.low and select(2, record(usage.log, index - 1)) or usage.extra
end

local function restart_if_unused(usage)
  if usage.used == 0 then usage.log.low, usage.extra = usage.log.high, 0 end
end

local function log_advance(spec, usage, at)
  local aged_out = partition_point(usage.log, 1, at - spec.period + 1)
  local extra = total_before(usage, aged_out)
  usage.used, usage.extra, usage.log.low = usage.extra + usage.used - extra, extra, aged_out
  restart_if_unused(usage)
end

local function log_ready_at(spec, usage, most_used)
  local index = partition_point(usage.log, 2, usage.extra + usage.used - most_used)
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
  local kept = partition_point(log, 2, total)
  if kept < log.high then
    put_record(log, kept, (record(log, kept)), total)
    log.high = kept + 1
  end
  restart_if_unused(usage)
end

local function log_refund(usage, amount, paid_at)
  local log = usage.log
  local index = partition_point(log, 1, paid_at)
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

-- token_bucket.rs

local function arrivals(spec, progress, elapsed)
  if spec.kind ~= INTERVAL then return mul_div(elapsed, spec.tokens, progress, spec.period) end
  local periods, rest = mul_div(elapsed, 1, progress, spec.period)
  return periods * spec.tokens, rest
end

local function drained_at(spec, usage, most_used)
  local missing, until_next = usage.used - most_used, spec.period - usage.extra
  if spec.kind == INTERVAL then
    return usage.at + floor((missing - 1) / spec.tokens) * spec.period + until_next
  end
  return usage.at + mul_div(missing - 1, spec.period, until_next + spec.tokens - 1, spec.tokens)
end

-- fixed_window.rs. A calendar's windows come from the caller, so this one may be unknown.

local function window(spec, instant)
  if spec.kind ~= CALENDAR then
    local start = instant - instant % spec.period
    return start, start + spec.period
  end
  for start, finish in pairs(spec.windows) do
    if start <= instant and instant < finish then return start, finish end
  end
end

-- algorithm/mod.rs

local function fill_time(shape)
  if shape.kind == INTERVAL then return math.ceil(shape.capacity / shape.tokens) * shape.period end
  if shape.kind > LEAKY then return shape.kind == COUNTER and 2 * shape.period or shape.period end
  return (mul_div(shape.capacity, shape.period, shape.tokens - 1, shape.tokens))
end

local function give_back(spec, usage, amount)
  if spec.kind == LOG then return log_give_back(usage, amount) end
  if spec.kind == COUNTER then usage.extra = max(usage.extra - max(amount - usage.used, 0), 0) end
  usage.used = max(usage.used - amount, 0)
  if usage.used == 0 and (spec.kind == GREEDY or spec.kind == LEAKY) then usage.extra = 0 end
end

local function advance(spec, usage, at)
  if spec.refills then
    local arrived
    arrived, usage.extra = arrivals(spec, usage.extra, at - usage.at)
    give_back(spec, usage, arrived)
  elseif spec.kind == LOG then
    log_advance(spec, usage, at)
  elseif spec.kind == COUNTER then
    local windows = floor(at / spec.period) - floor(usage.at / spec.period)
    if windows > 0 then usage.used, usage.extra = 0, windows == 1 and usage.used or 0 end
  elseif at >= usage.extra then
    local start, finish = window(spec, at)
    usage.used, usage.extra = usage.at >= start and usage.used or 0, finish
  end
  usage.at = at
end

local function room(spec, usage)
  if spec.kind == LEAKY then return usage.used == 0 and spec.capacity or -1 end
  if spec.kind ~= COUNTER then return spec.capacity - usage.used end
  local period = spec.period
  local carried = mul_div(usage.extra, period - usage.at % period, period - 1, period)
  return spec.capacity - usage.used - carried
end

local function ready_at(spec, usage, amount)
  if room(spec, usage) >= amount then return usage.at end
  local most_used = spec.kind == LEAKY and 0 or spec.capacity - amount
  if spec.refills then return drained_at(spec, usage, most_used) end
  if spec.kind == LOG then return log_ready_at(spec, usage, most_used) end
  if spec.kind ~= COUNTER then return usage.extra end
  local _, faded_at = window(spec, usage.at)
  if usage.used <= most_used then return faded_at - mul_div(most_used - usage.used, spec.period, 0, usage.extra) end
  return faded_at + spec.period - mul_div(most_used, spec.period, 0, usage.used)
end

local function charge(spec, usage, amount)
  if spec.kind == LOG then return log_charge(usage, amount) end
  usage.used = min(usage.used + amount, MAX_USED)
end

local function refund(spec, usage, amount, paid_at)
  if spec.kind == LOG then return log_refund(usage, amount, paid_at) end
  if spec.refills then
    if usage.at < paid_at + fill_time(spec) then give_back(spec, usage, amount) end
    return
  end
  local start, finish = window(spec, usage.at)
  if start <= paid_at and paid_at < finish then
    usage.used = max(usage.used - amount, 0)
  elseif spec.kind == COUNTER and start - spec.period <= paid_at and paid_at < start then
    usage.extra = max(usage.extra - amount, 0)
  end
end

local function amount_of(spec, cost)
  return spec.counts_calls and 1 or cost
end

local function load(spec, usage)
  return spec.kind == COUNTER and spec.capacity - room(spec, usage) or usage.used
end

-- changed_limits.rs

local function is_same_version(entry, spec)
  if entry.id ~= spec.id or entry.kind ~= spec.kind or entry.period ~= spec.period then return false end
  return not spec.refills
    or (entry.capacity == spec.capacity and entry.tokens == spec.tokens and entry.starts_low == spec.starts_low)
end

local function carry_over(spec, source, newest, at)
  local is_same, last_write = is_same_version(source, spec), max(newest.at, source.at)
  local is_window = spec.kind == FIXED or spec.kind == CALENDAR
  local usage = { at = source.at, used = source.used, extra = source.extra, claimed_until = 0, rank = 0 }
  if spec.kind == LOG then usage.log = new_log(source.ring) end
  if not is_same then
    local same_footing = source.kind == spec.kind and source.period == spec.period
    if is_window or (spec.refills and not same_footing) then usage.extra = 0 end
  elseif is_window and last_write >= source.extra then
    usage.at, usage.used, usage.extra = last_write, 0, 0
  else
    advance(spec, usage, last_write)
  end

  local debt = max(usage.used - source.capacity, newest.used - newest.capacity, 0)
  if source.unseen >= 0 then
    charge(spec, usage, source.unseen)
  else
    give_back(spec, usage, -source.unseen)
  end
  if spec.refills then usage.used = min(usage.used, spec.capacity + debt) end
  advance(spec, usage, at)

  if newest.claimed_until > at then usage.claimed_until, usage.rank = newest.claimed_until, newest.rank end
  -- What a late waiter is charged from: the stored usage, or false for the present one.
  usage.stored = is_same and source == newest and source.unseen == 0 and source
  return usage
end

-- A limit's usage at `at`, from the live entries of its versions.
local function find_usage(bucket, spec, versions, at)
  for _, entry in ipairs(versions) do
    if is_same_version(entry, spec) then
      entry.is_claimed = true
      return carry_over(spec, entry, versions[1], at)
    end
  end
  local fullest
  for _, entry in ipairs(versions) do
    local usage = carry_over(spec, entry, versions[1], at)
    if not fullest or load(spec, usage) > load(spec, fullest) then fullest = usage end
    bucket.adopts = true
  end
  if fullest then return fullest end
  local fresh = { at = at, used = spec.capacity - spec.initial, extra = 0, claimed_until = 0, rank = 0 }
  if spec.kind == LOG then fresh.log = new_log() end
  fresh.stored = { used = 0 }
  bucket.is_new = bucket.is_new or spec.remembers
  advance(spec, fresh, at)
  return fresh
end

-- Gives the bucket a usage for each of its policy's limits, at the bucket's time.
local function arrange(bucket, entries, at)
  local usages, others = {}, {}
  bucket.at, bucket.usages, bucket.others = at, usages, others
  bucket.is_new, bucket.adopts = false, false
  for i, spec in ipairs(bucket.policy) do
    local versions = {}
    for _, entry in ipairs(entries) do
      if entry.expires > at and entry.id == spec.id then versions[#versions + 1] = entry end
    end
    usages[i] = find_usage(bucket, spec, versions, at)
    usages[i].used_before = usages[i].used
  end
  for _, entry in ipairs(entries) do
    if entry.expires > at and not entry.is_claimed and #usages + #others < MAX_ENTRIES then
      others[#others + 1] = entry
    end
  end
end

local function tell_other_versions(spec, usage, others)
  for _, other in ipairs(others) do
    if other.id == spec.id then
      other.unseen = max(min(other.unseen + usage.used - usage.used_before, MAX_USED), -MAX_USED)
      other.expires = max(other.expires, min(other.at + fill_time(other), HORIZON))
      usage.expires = max(usage.expires, other.expires)
    end
  end
end

-- codec.rs

local function read_policy(packed)
  local policy, count = {}, string.byte(packed, 4)
  local call_counters, at
  policy.ban, policy.linger, policy.grace, policy.largest_cost, call_counters, at =
    read('<I7I7I7I7I4', packed, HEADER_SIZE + ENTRY_SIZE * count + 1)
  for i = 1, count do
    local kind, flags, id, capacity, tokens, period, _, _, _, spare =
      read(ENTRY, packed, HEADER_SIZE + ENTRY_SIZE * (i - 1) + 1)
    local initial = kind == LEAKY and capacity or spare
    policy[i] = {
      kind = kind, id = id, capacity = capacity, period = period, tokens = tokens,
      initial = initial, queue = spare, refills = kind <= LEAKY,
      starts_low = flags == STARTS_LOW, remembers = kind == INTERVAL or flags == STARTS_LOW,
      counts_calls = floor(call_counters / 2 ^ (i - 1)) % 2 == 1,
      windows = kind == CALENDAR and {},
    }
    policy.has_log = policy.has_log or kind == LOG
  end
  while at <= #packed do
    local i, start, finish
    i, start, finish, at = read('<BI7I7', packed, at)
    policy[i].windows[start] = finish
  end
  return policy
end

local function is_sound(entry)
  return entry.kind >= GREEDY and entry.kind <= LOG and entry.period > 0
    and min(entry.capacity, entry.tokens) > 0 and max(entry.capacity, entry.tokens) <= MAX_SIZE
    and max(entry.expires, entry.at, entry.claimed_until) <= HORIZON
    and max(math.abs(entry.unseen), entry.used, entry.rank) <= MAX_USED + MAX_SIZE
    and entry.extra < (entry.kind <= LEAKY and entry.period or 2 ^ 53)
end

-- The entry at `from` and the position after it, or nothing.
local function decode_entry(bucket, from)
  local head = bucket.head
  if from + ENTRY_SIZE - 1 > #head then return end
  local kind, flags, id, capacity, tokens, period, expires, at, used, extra, after = read(ENTRY, head, from)
  local entry = {
    kind = kind, id = id, capacity = capacity, tokens = tokens, period = period,
    starts_low = flags % 2 == STARTS_LOW, had_notes = flags >= HAS_NOTES,
    expires = expires, at = at, used = used, extra = extra, unseen = 0, claimed_until = 0, rank = 0,
  }
  local rest = (entry.had_notes and NOTES_SIZE or 0) + (kind == LOG and RING_SIZE or 0)
  if flags > STARTS_LOW + HAS_NOTES or after + rest - 1 > #head then return end
  if entry.had_notes then entry.unseen, entry.claimed_until, entry.rank, after = read(NOTES, head, after) end
  if kind == LOG then
    local ring = { key = bucket.key, head = head, seen = {} }
    ring.first, ring.count, ring.slots, after = read(RING, head, after)
    if ring.count > ring.slots then return end
    entry.ring = ring
  end
  if is_sound(entry) then return entry, after end
end

-- Reads the entries and the ban of a value whose start is the bucket's head. True if it is ours.
local function decode(bucket)
  if #bucket.head < HEADER_SIZE then return false end
  local magic, count, banned_until, from = read(HEADER, bucket.head)
  if magic ~= MAGIC_AND_VERSION or banned_until > HORIZON then return false end
  bucket.banned_until = banned_until
  if #bucket.head < min(bucket.size, HEADER_SIZE + count * (ENTRY_SIZE + NOTES_SIZE + RING_SIZE)) then
    bucket.head = call('GET', bucket.key)
  end
  for i = 1, count do
    bucket.entries[i], from = decode_entry(bucket, from)
    if not from then return false end
  end
  for _, entry in ipairs(bucket.entries) do
    if entry.ring then entry.ring.offset, from = from - 1, from + entry.ring.slots * RECORD_SIZE end
  end
  return from - 1 == bucket.size
end

local function has_notes(usage)
  return (usage.unseen or 0) ~= 0 or usage.claimed_until > 0 or usage.rank > 0
end

local function encode_entry(shape, usage)
  local notes = has_notes(usage) and pack(NOTES, usage.unseen or 0, usage.claimed_until, usage.rank)
  local flags = (shape.starts_low and STARTS_LOW or 0) + (notes and HAS_NOTES or 0)
  return pack(ENTRY, shape.kind, flags, shape.id, shape.capacity, shape.tokens, shape.period,
    usage.expires, usage.at, usage.used, usage.extra) .. (notes or '')
end

-- The bucket as it was, with only those records of its logs that were read. They are the ones that
-- the caller's own searches end on.
local function abridge(bucket)
  local parts, records = { sub(bucket.head, 1, HEADER_SIZE) }, {}
  for _, entry in ipairs(bucket.entries) do
    parts[#parts + 1] = encode_entry(entry, entry)
    if entry.ring then
      local indexes = {}
      for index in pairs(entry.ring.seen) do indexes[#indexes + 1] = index end
      table.sort(indexes)
      for _, index in ipairs(indexes) do records[#records + 1] = entry.ring.seen[index] end
      parts[#parts + 1] = pack(RING, 0, #indexes, #indexes)
    end
  end
  return table.concat(parts) .. table.concat(records)
end

local function changed_records(log)
  local records, from = {}, max(log.low, log.changed)
  for index = from, log.high - 1 do
    records[#records + 1] = pack(RECORD, log.at[index], log.total[index])
  end
  return table.concat(records), from
end

-- Whether the value keeps its layout, and each ring suits its log.
local function can_save_in_place(bucket, shapes, usages)
  if bucket.size <= SMALL or #shapes ~= #bucket.entries then return false end
  for i, entry in ipairs(bucket.entries) do
    local log = usages[i].log
    if shapes[i].kind ~= entry.kind or has_notes(usages[i]) ~= entry.had_notes then return false end
    if log and log.ring ~= entry.ring then return false end
    local count = log and log.high - log.low
    if log and (count > log.ring.slots or count * 8 < log.ring.slots - 8) then return false end
  end
  return true
end

local function save_in_place(key, head, logs, ttl)
  call('SETRANGE', key, '0', head)
  for _, log in ipairs(logs) do
    local ring, records, from = log.ring, changed_records(log)
    while #records > 0 do
      local slot = (ring.first + from) % ring.slots
      local fitting = sub(records, 1, (ring.slots - slot) * RECORD_SIZE)
      call('SETRANGE', key, string.format('%d', ring.offset + slot * RECORD_SIZE), fitting)
      records, from = sub(records, #fitting + 1), from + ring.slots - slot
    end
  end
  call('PEXPIRE', key, ttl)
end

-- A log's records from its first slot on, and as many empty slots again to grow into.
local function encode_ring(log, value)
  local ring, kept = log.ring, ''
  if log.low < log.changed then
    local region = sub(value, ring.offset + 1, ring.offset + ring.slots * RECORD_SIZE)
    local start = (ring.first + log.low) % ring.slots * RECORD_SIZE
    local count = min(log.changed, log.high) - log.low
    kept = sub(region .. region, start + 1, start + count * RECORD_SIZE)
  end
  return kept .. changed_records(log) .. string.rep('\0', (log.high - log.low) * RECORD_SIZE)
end

local function encode_and_save(bucket, shapes, usages, life)
  local ttl = string.format('%d', (kept_until(life, bucket.at) - now) / 1000 + margin_ms)
  local in_place = can_save_in_place(bucket, shapes, usages)
  local parts, logs = { pack(HEADER, MAGIC_AND_VERSION, #shapes, bucket.banned_until) }, {}
  for i, usage in ipairs(usages) do
    parts[#parts + 1] = encode_entry(shapes[i], usage)
    local log = usage.log
    if log then
      local ring, count = log.ring, log.high - log.low
      logs[#logs + 1] = log
      parts[#parts + 1] = in_place
        and pack(RING, (ring.first + log.low) % max(ring.slots, 1), count, ring.slots)
        or pack(RING, 0, count, 2 * count)
    end
  end
  if in_place then return save_in_place(bucket.key, table.concat(parts), logs, ttl) end
  local value = #bucket.head < bucket.size and call('GET', bucket.key) or bucket.head
  for _, log in ipairs(logs) do parts[#parts + 1] = encode_ring(log, value) end
  call('SET', bucket.key, table.concat(parts), 'PX', ttl)
end

-- view.rs and apply.rs

-- The bucket, or nothing and the reply that says why: the start of a foreign value, or an instant
-- whose calendar window the caller must send.
local function open(key, policy)
  local head = policy.has_log and redis.pcall('GETRANGE', key, '0', string.format('%d', SMALL))
  if not head or head == '' then head = redis.pcall('GET', key) end
  if type(head) == 'table' then
    if not string.find(head.err, 'WRONGTYPE', 1, true) then error(head) end
    return nil, ''
  end
  local bucket = { key = key, policy = policy, head = head or '', size = 0, entries = {}, banned_until = 0 }
  if head then
    bucket.size = policy.has_log and #head > SMALL and call('STRLEN', key) or #head
    if not decode(bucket) then return nil, sub(head, 1, #MAGIC_AND_VERSION) end
  end
  local at = now
  for _, entry in ipairs(bucket.entries) do
    at, bucket.has_ring = max(at, entry.at), bucket.has_ring or entry.ring
  end
  for _, spec in ipairs(policy) do
    if spec.windows and not window(spec, now) then return nil, now end
    if spec.windows and not window(spec, at) then return nil, at end
  end
  arrange(bucket, bucket.entries, at)
  return bucket
end

local function waits(spec, operation)
  return (operation.verb == QUEUE or operation.verb == FORGO_QUEUE) and spec.kind == LEAKY
end

-- Reads the records from which the caller works out a log's waits.
local function read_waits(bucket, cost)
  for i, spec in ipairs(bucket.policy) do
    if spec.kind == LOG then
      for _, amount in ipairs({ 1, amount_of(spec, cost), spec.capacity }) do
        ready_at(spec, bucket.usages[i], min(amount, spec.capacity))
      end
    end
  end
end

local REFUSED, CLAIMED, HIT_A_LIMIT = {}, {}, {}

-- One of those three, or the cost to charge.
local function judge(bucket, operation)
  local policy, verb = bucket.policy, operation.verb
  local cost = verb == TAKE_UP_TO and min(operation.cost, 1) or operation.cost
  if policy.has_log then read_waits(bucket, cost) end
  if cost > policy.largest_cost or bucket.banned_until > bucket.at then return REFUSED end
  for _, usage in ipairs(bucket.usages) do
    if verb == TURN and usage.claimed_until > 0 and operation.rank > usage.rank then return CLAIMED end
  end
  local most = operation.cost
  for i, spec in ipairs(policy) do
    local usage, amount = bucket.usages[i], amount_of(spec, cost)
    local space = usage.claimed_until > 0 and verb ~= TURN and -1 or room(spec, usage)
    if space < amount and not (waits(spec, operation) and max(usage.used - amount, 0) < spec.queue) then
      return HIT_A_LIMIT
    end
    if not spec.counts_calls then most = min(most, space) end
  end
  return { cost = verb == TAKE_UP_TO and most or cost }
end

local function write(bucket)
  bucket.written, bucket.is_new, bucket.adopts = true, false, false
  for _, usage in ipairs(bucket.usages) do usage.stored, usage.earlier = usage, nil end
end

local function hold_off(bucket, duration)
  bucket.banned_until = max(bucket.banned_until, min(bucket.at + duration, HORIZON))
  write(bucket)
end

local function usage_since(spec, stored, since, at)
  if not spec.refills or spec.remembers or not stored then return end
  if stored.used == 0 then return at - since > GRACE and { at = since, used = 0, extra = 0 } end
  local usage = { at = stored.at, used = stored.used, extra = stored.extra }
  advance(spec, usage, max(since, stored.at))
  return usage
end

local function take_turn(bucket, cost, late)
  local earlier = {}
  for i, spec in ipairs(bucket.policy) do
    earlier[i] = usage_since(spec, bucket.usages[i].stored, max(bucket.at - late, 0), bucket.at)
  end
  write(bucket)
  for i, spec in ipairs(bucket.policy) do
    local usage = bucket.usages[i]
    usage.claimed_until, usage.rank = 0, 0
    if earlier[i] and earlier[i].at < bucket.at then
      -- Other versions are told of the charge, and not of what has drained since.
      usage.used_before = usage.used_before - usage.used - amount_of(spec, cost)
      charge(spec, earlier[i], amount_of(spec, cost))
      usage.at, usage.used, usage.extra = earlier[i].at, earlier[i].used, earlier[i].extra
      advance(spec, usage, bucket.at)
      usage.used_before, usage.stored, usage.earlier = usage.used_before + usage.used, earlier[i], earlier[i]
    else
      charge(spec, usage, amount_of(spec, cost))
    end
  end
end

local function claim(bucket, operation)
  local ready = bucket.at
  for i, spec in ipairs(bucket.policy) do
    ready = max(ready, ready_at(spec, bucket.usages[i], amount_of(spec, operation.cost)))
  end
  for _, usage in ipairs(bucket.usages) do
    usage.claimed_until = min(min(ready, bucket.at + LEASE) + GRACE, HORIZON)
    usage.rank = min(operation.rank, floor(bucket.at / 1000))
  end
  write(bucket)
end

local function act(bucket, operation, all_pass)
  local policy, verb, verdict = bucket.policy, operation.verb, operation.verdict
  if verb == ESTIMATE then return end
  bucket.has_refused = bucket.has_refused or not verdict.cost
  if all_pass and verb == TURN then
    take_turn(bucket, verdict.cost, operation.time)
  elseif all_pass and verb <= QUEUE then
    for i, spec in ipairs(policy) do charge(spec, bucket.usages[i], amount_of(spec, verdict.cost)) end
    write(bucket)
  elseif verdict == HIT_A_LIMIT and verb == TURN and operation.claims == 1 then
    claim(bucket, operation)
  elseif verdict == HIT_A_LIMIT and policy.ban > 0 and verb ~= TURN then
    hold_off(bucket, policy.ban)
  elseif bucket.is_new or bucket.adopts then
    write(bucket)
  end
end

local function adjust(bucket, operation)
  local verb, cost = operation.verb, operation.cost
  if verb == HOLD_OFF then return hold_off(bucket, operation.time) end
  if verb == INSPECT then
    bucket.is_inspected = true
    return
  end
  if verb == RESET then
    bucket.banned_until, bucket.written, bucket.was_reset = 0, false, true
    return arrange(bucket, {}, now)
  end
  if (verb == REFUND or verb == CANCEL) and bucket.is_new then return end
  local changes = verb ~= WITHDRAW
  for i, spec in ipairs(bucket.policy) do
    local usage = bucket.usages[i]
    if verb == ADD then
      give_back(spec, usage, cost)
    elseif verb == SURCHARGE then
      charge(spec, usage, spec.counts_calls and 0 or min(cost, MAX_SIZE))
    elseif verb == REPAY then
      charge(spec, usage, i == operation.time and min(cost, MAX_SIZE) or 0)
    elseif verb ~= WITHDRAW then
      refund(spec, usage, verb == REFUND and spec.counts_calls and 0 or amount_of(spec, cost), operation.time)
    elseif usage.claimed_until > 0 and operation.rank <= usage.rank then
      usage.claimed_until, usage.rank, changes = 0, 0, true
    end
  end
  if changes then write(bucket) end
end

-- One operation on each of several buckets, `times` over. If any refuses, none is charged.
local function apply(operations, times)
  for _ = 1, times do
    local all_pass = true
    for _, operation in ipairs(operations) do
      if operation.verb < ADD then
        operation.verdict = judge(operation.bucket, operation)
        all_pass = all_pass and operation.verdict.cost ~= nil
      end
    end
    for _, operation in ipairs(operations) do
      if operation.verb < ADD then
        act(operation.bucket, operation, all_pass)
      else
        adjust(operation.bucket, operation)
      end
    end
    if not all_pass then return end
  end
end

-- Sets when each entry expires, and gives the instant from which nothing in the bucket matters.
local function seal(bucket)
  local policy, usages = bucket.policy, bucket.usages
  if bucket.banned_until <= bucket.at then bucket.banned_until = 0 end
  local life = max(bucket.at + policy.linger, bucket.banned_until)
  for i, spec in ipairs(policy) do
    local usage, earlier = usages[i], usages[i].earlier
    local at_least = earlier and bucket.at + GRACE or usage.claimed_until
    usage.expires = min(max(ready_at(spec, usage, spec.capacity), at_least), HORIZON)
    tell_other_versions(spec, usage, bucket.others)
    if earlier then usage.at, usage.used, usage.extra = earlier.at, earlier.used, earlier.extra end
    life = max(life, usages[i].expires)
  end
  life = min(life + policy.grace, HORIZON)
  for i, spec in ipairs(policy) do
    if spec.remembers then usages[i].expires = life end
  end
  for _, other in ipairs(bucket.others) do life = max(life, other.expires) end
  return life
end

-- Saves the bucket if it has changed, and gives it as it was.
local function close(bucket)
  local before = bucket.size > 0 and bucket.head
  local is_wanted = bucket.is_inspected or (bucket.has_refused and bucket.size <= RECALLED)
  if #bucket.head < bucket.size and is_wanted then
    before = call('GET', bucket.key)
  elseif bucket.has_ring and bucket.size > SMALL and not is_wanted then
    before = { abridge(bucket) }
  end
  local life = bucket.written and seal(bucket)
  if life and life > now then
    local shapes, usages = { unpack(bucket.policy) }, bucket.usages
    for _, other in ipairs(bucket.others) do
      other.log = other.ring and new_log(other.ring)
      shapes[#shapes + 1], usages[#usages + 1] = other, other
    end
    encode_and_save(bucket, shapes, usages, life)
  elseif (life or bucket.was_reset) and before then
    call('DEL', bucket.key)
  end
  return before
end

-- The rest of the plan: a policy for each key that is not plain, then runs of operations.

local policies, buckets = {}, {}

local function open_key(key, number)
  policies[number] = policies[number] or read_policy(ARGV[number])
  local bucket, failure = open(KEYS[key], policies[number])
  buckets[key], replies[key] = bucket, failure
  return bucket
end

for _, run in ipairs(deferred or {}) do
  local bucket = open_key(run.key, run.policy)
  if bucket then apply({ { bucket = bucket, verb = TAKE, cost = run.cost } }, run.times) end
end
for key = plain_keys + 1, #KEYS do
  local number
  number, cursor = read('<I2', plan, cursor)
  open_key(key, number)
end
while cursor <= #plan do
  local operations, all_open, times, count = {}, true
  times, count, cursor = read('<I2I2', plan, cursor)
  for i = 1, count do
    local key, verb, cost, time, rank, claims
    key, verb, cost, time, rank, claims, cursor = read('<I2BI7I7I7I7', plan, cursor)
    operations[i] =
      { bucket = buckets[key], verb = verb, cost = cost, time = time, rank = rank, claims = claims }
    all_open = all_open and buckets[key]
  end
  if all_open then apply(operations, times) end
end
for key = 1, #KEYS do
  if buckets[key] then replies[key] = close(buckets[key]) end
end
return replies
