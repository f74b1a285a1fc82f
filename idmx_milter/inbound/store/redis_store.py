"""The store that several bridges share, in Redis or Valkey."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from idmx_milter.inbound.store.base import RATE_WINDOW, RETENTION, Record, StoreError, Taken
from idmx_milter.runtime.errors import OperatorError

LEASE = 10  # seconds for which a claim outlives the bridge that made it
_TIMEOUT = 3
_CONNECTIONS = 32
_PREFIX = "idmx:1:"  # the number is the version of this layout
# A key's value is a mark and then a claim's token, or a record's SHA-256 and response.
_CLAIM, _RECORD = b"C", b"R"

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
    """It answers, but is set up so that it may forget records."""


class RedisStore:
    def __init__(self, url: str) -> None:
        try:
            pool: Any = redis.asyncio.BlockingConnectionPool.from_url(
                url,
                max_connections=_CONNECTIONS,
                timeout=_TIMEOUT,
                socket_timeout=_TIMEOUT,
                socket_connect_timeout=_TIMEOUT,
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            )
            pool.make_connection()  # an unknown option in the URL shows only now
        except (ValueError, TypeError):
            raise OperatorError('inbound.store: expected a URL such as "redis://host/0"') from None
        self._redis: Any = redis.asyncio.Redis.from_pool(pool)
        self._token = _CLAIM + secrets.token_bytes(16)
        self._claimed: set[str] = set()
        self._found_safe = False

    async def check(self) -> None:
        """Asks INFO, as hosted services often forbid CONFIG."""
        with _store_errors():
            info = await self._redis.info("memory") | await self._redis.info("persistence")
        faults = []
        if (policy := info.get("maxmemory_policy")) != "noeviction":
            faults.append(f"may evict records ({policy}); set 'maxmemory-policy noeviction'")
        if not info.get("aof_enabled"):
            faults.append("would forget records in a crash; set 'appendonly yes'")
        self._found_safe = not faults
        if faults:
            raise UnsafeStore(f"Redis {', and '.join(faults)}")

    async def claim(self, name: str) -> Record | None:
        if not self._found_safe:
            await self.check()
        value = await self._take(name)
        if value is None:
            self._claimed.add(name)
            return None
        if not value.startswith(_RECORD):
            raise Taken
        return Record(value[1:33], value[33:])

    async def confirm(self, name: str) -> None:
        if await self._take(name) is not None:
            raise Taken

    async def save(self, name: str, record: Record) -> None:
        with _store_errors():
            await self._redis.set(_key(name), _RECORD + record.sha256 + record.response, RETENTION)
        self._claimed.discard(name)

    async def release(self, name: str) -> None:
        self._claimed.discard(name)
        with contextlib.suppress(StoreError):  # then it runs out by itself
            await self._extend([name], 0)

    async def count(self, counter: str, more: int) -> tuple[int, int]:
        with _store_errors():
            count, left = await self._redis.eval(_COUNT, 1, _PREFIX + counter, more, RATE_WINDOW)
        return count, max(left, 1)

    async def maintain(self) -> None:
        if self._claimed:
            await self._extend(list(self._claimed), LEASE)
        await self.check()

    async def aclose(self) -> None:
        await self._redis.aclose()

    async def _take(self, name: str) -> bytes | None:
        """What stands in the way, or None if the claim is now ours."""
        with _store_errors():
            value: bytes | None = await self._redis.eval(_TAKE, 1, _key(name), self._token, LEASE)
        return value

    async def _extend(self, names: list[str], seconds: int) -> None:
        with _store_errors():
            await self._redis.eval(_EXTEND, len(names), *map(_key, names), self._token, seconds)


def redis_problem(url: str) -> str | None:
    """Why a bridge could not use this store now, if it could not. Blocks."""

    async def check() -> None:
        async with contextlib.aclosing(RedisStore(url)) as store:
            await store.check()

    try:
        asyncio.run(check())
    except (StoreError, OperatorError) as error:
        return str(error)
    return None


def _key(name: str) -> str:
    return f"{_PREFIX}key:{name}"


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, OSError) as error:
        raise StoreError(f"Redis: {error}") from None
