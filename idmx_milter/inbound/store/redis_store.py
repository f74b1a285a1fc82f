"""The store that several bridges share, in Redis or Valkey."""

import asyncio
import contextlib
import re
import secrets
from collections.abc import Iterator
from typing import Any

import redis

from idmx_milter.config.model import Persistence
from idmx_milter.inbound.store.base import RATE_WINDOW, RETENTION, Record, StoreError, Taken
from idmx_milter.inbound.store.redis_client import RedisClient

LEASE = 10  # seconds for which a claim outlives the bridge that made it
_USABLE_MEMORY = 0.9  # of maxmemory; the rest is for the records of deliveries under way
_PREFIX = "idmx:1:"  # the number is the version of this layout
# A key's value is a mark and then a claim's token, or a record's SHA-256 and response.
# A release that lacks a mark takes the value for a claim, and so does not deliver again.
_CLAIM, _RECORD, _COMPRESSED_RECORD = b"C", b"R", b"Z"
_CLIENT_DUMP = re.compile(r"<redis\..*?> - ")  # redis-py prints one for each Sentinel that failed

# Each script may run twice, as a command is repeated when its connection breaks.
_TAKE = """
local value = redis.call('GET', KEYS[1])
if value and value ~= ARGV[1] then return value end
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
"""
_EXTEND = """
for _, key in ipairs(KEYS) do
    if redis.call('GET', key) == ARGV[1] then redis.call('EXPIRE', key, ARGV[2]) end
end
"""
_COUNT = """
if ARGV[1] ~= '0' and redis.call('INCRBY', KEYS[1], ARGV[1]) == tonumber(ARGV[1]) then
    redis.call('EXPIRE', KEYS[1], ARGV[2])
end
return {tonumber(redis.call('GET', KEYS[1]) or 0), redis.call('TTL', KEYS[1])}
"""


class UnsafeStore(StoreError):
    """It answers, but is set up so that it cannot serve, or may forget records."""


class RedisStore:
    def __init__(self, url: str, persistence: Persistence) -> None:
        self._client = RedisClient(url)
        self._redis = self._client.commands
        self._persistence = persistence
        self._token = _CLAIM + secrets.token_bytes(16)
        self._claimed: set[str] = set()
        self._found_safe = False

    async def check(self) -> None:
        """Asks INFO, as hosted services often forbid CONFIG."""
        with _store_errors():
            info = await self._redis.info()
            self._found_safe = False
            if info.get("role") == "slave":
                await self._client.reconnect()  # the name or address may by now lead elsewhere
                raise StoreError("Redis is a replica; inbound.store must lead to the primary")
            _check_settings(info, self._persistence)
            self._found_safe = True
            # This changes nothing, but is refused wherever a record would be.
            await self._redis.set(f"{_PREFIX}absent", "", xx=True)

    async def claim(self, name: str) -> Record | None:
        if not self._found_safe:
            await self.check()
        value = await self._take(name)
        if value is None:
            self._claimed.add(name)
            return None
        if not value.startswith((_RECORD, _COMPRESSED_RECORD)):
            raise Taken
        return Record.unpack(value[1:33], value[33:])

    async def confirm(self, name: str) -> None:
        if await self._take(name) is not None:
            raise Taken

    async def save(self, name: str, record: Record) -> None:
        packed = record.packed_response
        mark = _RECORD if packed == record.response else _COMPRESSED_RECORD
        with _store_errors():
            await self._redis.set(_key(name), mark + record.sha256 + packed, RETENTION)
        self._claimed.discard(name)

    async def release(self, name: str) -> None:
        self._claimed.discard(name)
        with contextlib.suppress(StoreError):  # then it runs out by itself
            await self._extend([name], 0)

    async def count(self, counter: str, more: int) -> tuple[int, int]:
        with _store_errors():
            count, left = await self._redis.eval(_COUNT, 1, _PREFIX + counter, more, RATE_WINDOW)
        return count, max(left, 1)

    async def fill(self, size_limit: int) -> float:
        """Redis does not say how much of its memory is ours."""
        with _store_errors():
            info = await self._redis.info("memory")
        room: float = info.get("maxmemory", 0) * _USABLE_MEMORY or size_limit
        return int(info.get("used_memory", 0)) / room

    async def maintain(self) -> None:
        if self._claimed:
            await self._extend(list(self._claimed), LEASE)
        await self._client.follow_sentinel()
        await self.check()

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _take(self, name: str) -> bytes | None:
        """What stands in the way, or None if the claim is now ours."""
        with _store_errors():
            value: bytes | None = await self._redis.eval(_TAKE, 1, _key(name), self._token, LEASE)
        return value

    async def _extend(self, names: list[str], seconds: int) -> None:
        with _store_errors():
            await self._redis.eval(_EXTEND, len(names), *map(_key, names), self._token, seconds)


def _check_settings(info: dict[str, Any], persistence: Persistence) -> None:
    mode = info.get("redis_mode") or info.get("server_mode")
    if mode == "cluster":
        raise UnsafeStore("Redis Cluster is not supported; use one primary, or Sentinel")
    if mode == "sentinel":
        raise UnsafeStore('this is a Sentinel; write "redis+sentinel://host1,host2/NAME/0"')
    faults = []
    if (policy := info.get("maxmemory_policy")) != "noeviction":
        faults.append(f"may evict records ({policy}); set 'maxmemory-policy noeviction'")
    if not info.get("aof_enabled") and persistence == "aof":
        faults.append(
            "would forget records in a crash; set 'appendonly yes', or to rely on its replicas,"
            ' inbound.store_persistence = "replicas"'
        )
    if faults:
        raise UnsafeStore(f"Redis {', and '.join(faults)}")
    if not info.get("aof_enabled") and not info.get("connected_slaves"):
        raise StoreError("Redis has no append-only file, and no replica is connected")


def redis_fill(url: str, persistence: Persistence, size_limit: int) -> float:
    """For `doctor`. Blocks, and raises StoreError if a bridge could not use this store now."""

    async def ask() -> float:
        async with contextlib.aclosing(RedisStore(url, persistence)) as store:
            await store.check()
            return await store.fill(size_limit)

    return asyncio.run(ask())


def _key(name: str) -> str:
    return f"{_PREFIX}key:{name}"


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, OSError) as error:
        raise StoreError(f"Redis: {_CLIENT_DUMP.sub('', str(error))}") from None
