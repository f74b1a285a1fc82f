"""Remembers lookups for their lifetime, and runs each only once at a time."""

from collections.abc import Awaitable, Callable
from typing import Generic

from idmx_milter.flights import Flights, Key, Memo, T


class LookupCache(Generic[Key, T]):
    """`look_up` returns a value and the seconds for which it holds. Errors are not kept."""

    def __init__(self, look_up: Callable[[Key], Awaitable[tuple[T, float]]]) -> None:
        self._look_up = look_up
        self._known: Memo[Key, T] = Memo()
        self._flights: Flights[Key, T] = Flights()

    def peek(self, key: Key) -> T | None:
        return self._known.get(key)

    async def get(self, key: Key) -> T:
        return self.peek(key) or await self._flights.join(key, lambda: self._fetch(key))

    async def _fetch(self, key: Key) -> T:
        value, lifetime = await self._look_up(key)
        self._known.set(key, value, lifetime)
        return value
