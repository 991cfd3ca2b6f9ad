-- Gives tokens back to a bucket of token_bucket.lua. ARGV is its capacity and the tokens.
local stored = redis.call('GET', KEYS[1])
if not stored then return 0 end
local tokens, updated = struct.unpack('<dd', stored)
redis.call('SET', KEYS[1], struct.pack('<dd', math.min(tonumber(ARGV[1]), tokens + ARGV[2]), updated), 'KEEPTTL')
return 1
