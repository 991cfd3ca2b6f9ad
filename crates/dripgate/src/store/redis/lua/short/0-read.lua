-- The short scripts serve buckets that the caller's own policy wrote last. short.rs writes their plan.
--
-- The reply is one string: the time, each key's value or a mark in its place, and the numbers of the
-- runs that were left for the general script.

local MISSING, UNREAD, FOREIGN = '\0', '\1', '\2'
local plain_keys, has_trials, cursor = read('<I2BI3', plan)

local found = plain_keys > 0 and call('MGET', unpack(KEYS, 1, plain_keys)) or {}
-- MGET takes a key of another type for a missing one. Saving finds that out, which is too late for a trial.
if has_trials == 1 then
  -- EXISTS is not among the permissions that users grant.
  for key = 1, plain_keys do
    local value = found[key]
    if value == MISSING or not value and redis.pcall('STRLEN', KEYS[key]) ~= 0 then found[key] = UNREAD end
  end
end
local logs = plain_keys < #KEYS and {}
for key = plain_keys + 1, #KEYS do
  local head = redis.pcall('GETRANGE', KEYS[key], '0', '512')
  found[key] = head ~= '' and ((head.err or head == MISSING) and UNREAD or head)
end
