-- A limiter for nginx: one script call for all of a request's buckets, on a pooled connection.
local redis = require('nginx.redis')

local POOL = {pool_size = 128}
local KEEP_IDLE_MS = 60000

-- Returns the access handler. Each of `variables` holds a key, whose bucket gets `per_hour` tokens.
return function(port, digest, per_hour, variables)
  -- Only the keys change. They are written and sent with no yield in between.
  local count, arguments = #variables, {}
  for i = 1, count do
    arguments[i] = ''
    arguments[count + 2 * i - 1] = tostring(per_hour)
    arguments[count + 2 * i] = tostring(per_hour / 3.6e9)
  end
  local key_count = tostring(count)

  return function()
    local connection = redis:new()
    if not connection:connect('127.0.0.1', port, POOL) then return ngx.exit(503) end
    local var = ngx.var
    for i = 1, count do
      arguments[i] = i .. ':' .. var[variables[i]]
    end
    local reply = connection:evalsha(digest, key_count, unpack(arguments))
    if not reply then return ngx.exit(503) end
    connection:set_keepalive(KEEP_IDLE_MS)

    ngx.header['X-RateLimit-Remaining'] = reply[2]
    if reply[1] == 0 then
      ngx.header['Retry-After'] = math.ceil(reply[3] / 1e6)
      return ngx.exit(429)
    end
  end
end
