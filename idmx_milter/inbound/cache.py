"""Remembers lookups for their lifetime, and runs each only once at a time."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

CAPACITY = 10_000


class LookupCache(Generic[K, V]):
    """`look_up` returns a value and the seconds for which it holds. Errors are not kept."""

    def __init__(self, look_up: Callable[[K], Awaitable[tuple[V, float]]]) -> None:
        self._look_up = look_up
        self._known: OrderedDict[K, tuple[V, float]] = OrderedDict()
        self._under_way: dict[K, asyncio.Task[V]] = {}

    def peek(self, key: K) -> V | None:
        value, expires = self._known.get(key, (None, 0))
        if expires <= time.monotonic():
            return None
        self._known.move_to_end(key)
        return value

    async def get(self, key: K) -> V:
        if (value := self.peek(key)) is not None:
            return value
        if key not in self._under_way:
            self._under_way[key] = asyncio.create_task(self._fetch(key))
        return await asyncio.shield(self._under_way[key])

    async def _fetch(self, key: K) -> V:
        try:
            value, lifetime = await self._look_up(key)
        finally:
            del self._under_way[key]
        self._known[key] = value, time.monotonic() + lifetime
        if len(self._known) > CAPACITY:
            self._known.popitem(last=False)
        return value
