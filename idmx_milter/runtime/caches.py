"""Two ways not to do the same work twice: share it while it runs, and remember it briefly."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping
from typing import Any, Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
T = TypeVar("T")

_MAX_ENTRIES = 20_000
_SWEEP_EVERY = 60


class SingleFlight(Generic[Key, T]):
    """One task for each key. It runs to its end even if those who wait for it give up."""

    def __init__(self) -> None:
        self.tasks: dict[Key, asyncio.Task[T]] = {}

    def start(self, key: Key, work: Callable[[], Coroutine[Any, Any, T]]) -> "asyncio.Task[T]":
        if key not in self.tasks:
            self.tasks[key] = asyncio.create_task(work())
            self.tasks[key].add_done_callback(lambda _: self._land(key))
        return self.tasks[key]

    async def join(self, key: Key, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return await asyncio.shield(self.start(key, work))

    def _land(self, key: Key) -> None:
        task = self.tasks.pop(key)
        if not task.cancelled():
            task.exception()  # whoever still waits gets it; asyncio need not report it


class TtlCache(Generic[Key, T]):
    """Values with a lifetime, in bounded memory. Safe to use from several threads."""

    def __init__(self) -> None:
        self._entries: dict[Key, tuple[T, float]] = {}
        self._sweep_at = 0.0

    def get(self, key: Key) -> T | None:
        entry = self._entries.get(key)
        return entry[0] if entry and entry[1] > time.monotonic() else None

    def set(self, key: Key, value: T, lifetime: float) -> None:
        now = time.monotonic()
        if len(self._entries) >= _MAX_ENTRIES:
            self.clear()
        elif now > self._sweep_at:
            self._sweep_at = now + _SWEEP_EVERY
            self._entries = {
                k: entry for k, entry in self._entries.copy().items() if entry[1] > now
            }
        self._entries[key] = (value, now + lifetime)

    def items(self) -> list[tuple[Key, T]]:
        now = time.monotonic()
        return [(key, value) for key, (value, ends) in self._entries.copy().items() if ends > now]

    def forget(self, key: Key) -> None:
        self._entries.pop(key, None)

    def clear(self) -> None:
        self._entries = {}


class LookupCache(Generic[Key, T]):
    """`look_up` returns a value and the seconds for which it holds. Errors are not kept."""

    def __init__(self, look_up: Callable[[Key], Awaitable[tuple[T, float]]]) -> None:
        self._look_up = look_up
        self._known: TtlCache[Key, T] = TtlCache()
        self._flights: SingleFlight[Key, T] = SingleFlight()

    def items(self) -> list[tuple[Key, T]]:
        return self._known.items()

    def peek(self, key: Key) -> T | None:
        return self._known.get(key)

    async def get(self, key: Key) -> T:
        if (known := self.peek(key)) is not None:
            return known
        return await self._flights.join(key, lambda: self._fetch(key))

    async def _fetch(self, key: Key) -> T:
        value, lifetime = await self._look_up(key)
        self._known.set(key, value, lifetime)
        return value


class BatchCache(Generic[Key, T]):
    """For lookups that cost about the same for many keys as for one. Errors are not kept."""

    def __init__(
        self, look_up: Callable[[list[Key]], Awaitable[Mapping[Key, T]]], lifetime: float
    ) -> None:
        self._look_up = look_up
        self._lifetime = lifetime
        self._known: TtlCache[Key, tuple[T, float]] = TtlCache()
        self._ageing: set[Key] = set()  # in use and past half their life; they join the next batch
        self._wanted: dict[Key, asyncio.Future[T]] = {}
        self._worker: asyncio.Task[None] | None = None

    async def get(self, key: Key, fresh: bool = False) -> T:
        if not fresh and (known := self._known.get(key)):
            if time.monotonic() > known[1]:
                self._ageing.add(key)
            return known[0]
        if key not in self._wanted:
            self._wanted[key] = asyncio.get_running_loop().create_future()
        if self._worker is None:
            self._worker = asyncio.create_task(self._work())
        return await asyncio.shield(self._wanted[key])

    async def _work(self) -> None:
        while wanted := self._wanted:
            keys, self._wanted, self._ageing = list({*wanted, *self._ageing}), {}, set()
            try:
                found = await self._look_up(keys)
            except Exception as error:
                for future in wanted.values():
                    future.set_exception(error)
                    future.exception()  # whoever still waits gets it; asyncio need not report it
                continue
            half_life = time.monotonic() + self._lifetime / 2
            for key, value in found.items() if self._lifetime else ():
                self._known.set(key, (value, half_life), self._lifetime)
            for key, future in wanted.items():
                future.set_result(found[key])
        self._worker = None
