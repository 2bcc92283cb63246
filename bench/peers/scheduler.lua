-- The Redis peer: an ordered queue, a capacity and fenced, expiring leases, in as few commands as they allow.
-- KEYS: the resource's hash, its queue, its leases by expiry, its free slots.
-- ARGV: "enqueue", agent, base   or   "release", id, lease id
-- Aging is one point a second. It is not floored, so that one fixed score keeps the order.
local resource, queue, leases, free = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local LEASE_MS, HISTORY_S = 600000, 600

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local settings = redis.call('HMGET', resource, 'capacity', 'busy', 'max_queue', 'alarm')
local capacity, busy, max_queue, alarm = settings[1] + 0, settings[2] + 0, settings[3] + 0, settings[4] + 0

local function admit(id)
  local token = redis.call('HINCRBY', resource, 'token', 1)
  local slot, lease, expires = redis.call('LPOP', free), redis.sha1hex(id .. time[2]), now + LEASE_MS
  redis.call('HSET', id, 'state', 'RUNNING', 'lease', lease, 'token', token, 'slot', slot)
  redis.call('ZADD', leases, expires, id)
  busy, alarm = busy + 1, math.min(alarm, expires)
  redis.call('HSET', resource, 'busy', busy, 'alarm', alarm)
  return {'admitted', id, lease, token, slot, expires}
end

local function finish(id, state)
  redis.call('LPUSH', free, redis.call('HGET', id, 'slot'))
  redis.call('HSET', id, 'state', state, 'lease', '')
  redis.call('EXPIRE', id, HISTORY_S)
  redis.call('ZREM', leases, id)
  busy = redis.call('HINCRBY', resource, 'busy', -1)
  local head = redis.call('ZPOPMIN', queue)[1]
  if head then admit(head) end
end

if alarm <= now then
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', leases, '-inf', now)) do finish(id, 'INTERRUPTED') end
  alarm = tonumber(redis.call('ZRANGE', leases, 0, 0, 'WITHSCORES')[2] or now + LEASE_MS)
  redis.call('HSET', resource, 'alarm', alarm)
end

if ARGV[1] == 'release' then
  if redis.call('HGET', ARGV[2], 'lease') ~= ARGV[3] then return {'not_found'} end
  finish(ARGV[2], 'COMPLETED')
  return {'released'}
end

if redis.call('ZCARD', queue) >= max_queue then return redis.error_reply('queue_full') end
local id = string.format('r%014x', redis.call('HINCRBY', resource, 'serial', 1))
redis.call('HSET', id, 'agent', ARGV[2], 'base', ARGV[3], 'enqueued', now, 'state', 'QUEUED')
if busy < capacity then return admit(id) end
redis.call('ZADD', queue, now - ARGV[3] * 1000, id)
return {'queued', id, redis.call('ZRANK', queue, id) + 1}
