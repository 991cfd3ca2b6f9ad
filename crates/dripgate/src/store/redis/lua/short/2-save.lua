-- Stores a bucket that matters until `life`. It was last written at `old_at`, to last until `old_life`.
local function save(key, value, life, old_life, old_at)
  local name, is_stored = KEYS[key], found[key] ~= MISSING
  if life <= now then return is_stored and call('DEL', name) end
  local has_ttl = is_stored and on_redis_clock
  local kept = not (has_ttl and life <= old_life) and kept_until(life, now)
  has_ttl = not kept or (has_ttl and kept <= kept_until(old_life, old_at))

  if key > plain_keys then
    value = with_records(logs[key], value)
    if not value then return has_ttl or call('PEXPIRE', name, ttl_until(kept)) end
    if has_ttl then return call('SET', name, value, 'KEEPTTL') end
  elseif has_ttl then
    return call('SETRANGE', name, '0', value)
  end
  if not call('SET', name, value, 'PX', ttl_until(kept), is_stored and 'XX' or 'NX') then found[key] = FOREIGN end
end
