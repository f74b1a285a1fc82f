"""Connects to the Redis that `inbound.store` names, directly or through Sentinel."""

import contextlib
from typing import Any
from urllib.parse import unquote, urlsplit

import redis.asyncio
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

from idmx_milter.runtime.errors import OperatorError

_TIMEOUT = 3
_SENTINEL_TIMEOUT = 1
_SENTINEL_PORT = 26379
_POOL: dict[str, Any] = {
    "max_connections": 32,
    "timeout": _TIMEOUT,
    "socket_timeout": _TIMEOUT,
    "socket_connect_timeout": _TIMEOUT,
    # The repeat is on a new connection, which after a failover leads to the new primary.
    "retry": Retry(NoBackoff(), 1, (redis.ConnectionError, redis.ReadOnlyError)),
}


class _SentinelPool(SentinelConnectionPool, redis.asyncio.BlockingConnectionPool):  # type: ignore[misc]
    """Waits for a free connection, where Sentinel's own pool would fail."""


class RedisClient:
    def __init__(self, url: str) -> None:
        by_sentinel = "+sentinel://" in url
        self._pool: Any
        try:
            self._pool = (
                _sentinel_pool(url)
                if by_sentinel
                else redis.asyncio.BlockingConnectionPool.from_url(url, **_POOL)
            )
            self._pool.make_connection()  # an unknown option in the URL shows only now
        except (ValueError, TypeError):
            example = "redis+sentinel://host1,host2/NAME/0" if by_sentinel else "redis://host/0"
            raise OperatorError(f'inbound.store: expected a URL such as "{example}"') from None
        self._sentinel = self._pool.sentinel_manager if by_sentinel else None
        self.commands: Any = redis.asyncio.Redis.from_pool(self._pool)

    async def reconnect(self) -> None:
        await self._pool.disconnect(inuse_connections=False)

    async def follow_sentinel(self) -> None:
        """A primary that was replaced takes writes, and loses them, until it hears of that."""
        if self._sentinel:
            with contextlib.suppress(redis.RedisError):  # the primary may outlive its Sentinels
                await self._pool.get_master_address()

    async def aclose(self) -> None:
        await self.commands.aclose()
        if self._sentinel:
            await self._sentinel.aclose()


def _sentinel_pool(url: str) -> _SentinelPool:
    """redis+sentinel://[USER:PASSWORD@]HOST[:PORT],.../NAME[/DB][?OPTIONS]"""
    scheme, _, rest = url.partition("+sentinel://")
    authority, _, target = rest.partition("/")
    login, at, hosts = authority.rpartition("@")
    path, _, query = target.partition("?")
    name, _, database = path.partition("/")
    addresses = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
    if not name or not all(address.hostname for address in addresses):
        raise ValueError
    options: dict[str, Any] = dict(parse_url(f"redis://{login}{at}/{database}?{query}"))
    options |= {"ssl": True} if scheme == "rediss" else {}
    for_sentinels = {key: value for key, value in options.items() if key.startswith("ssl")}
    for key in ("username", "password"):
        for_sentinels[key] = options.pop(f"sentinel_{key}", None)
    for_sentinels |= dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _SENTINEL_TIMEOUT)
    sentinel = Sentinel(
        [(str(address.hostname), address.port or _SENTINEL_PORT) for address in addresses],
        sentinel_kwargs=for_sentinels,
    )
    return _SentinelPool(unquote(name), sentinel, **(_POOL | options))  # type: ignore[no-untyped-call]
