"""Work that a daemon repeats in the background."""

import asyncio
import logging
import os
import sqlite3
from collections.abc import Awaitable, Callable

from idmx_milter.runtime.errors import Fatal, OperatorError

log = logging.getLogger(__name__)

_PAUSE_AFTER_FAILURE = 1


class Chores:
    """Only Fatal ends them. A lasting fault is logged once, and so is its end."""

    def __init__(
        self,
        expected: tuple[type[Exception], ...] = (),
        on_error: Callable[[Exception], None] = lambda _: None,
    ) -> None:
        """Errors that are `expected`, like those of files and stores, get no traceback."""
        self._expected: tuple[type[Exception], ...] = (
            OperatorError,
            OSError,
            sqlite3.Error,
            *expected,
        )
        self._on_error = on_error
        self._tasks: list[asyncio.Task[None]] = []

    def every(self, seconds: float, subject: str, chore: Callable[[], Awaitable[None]]) -> None:
        """Runs it now, and then at multiples of `seconds`, so that chores share a wake-up."""
        self._tasks.append(asyncio.create_task(self._repeat(seconds, subject, chore)))

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _repeat(
        self, seconds: float, subject: str, chore: Callable[[], Awaitable[None]]
    ) -> None:
        complaint, loop = None, asyncio.get_running_loop()
        while True:
            try:
                await chore()
            except Fatal as error:
                log.error("%s: %s; stopping", subject, error)
                os._exit(1)  # every daemon is built to survive a crash
            except Exception as error:
                self._on_error(error)
                if complaint != (complaint := str(error)):
                    unexpected = not isinstance(error, self._expected)
                    log.warning("%s: %s", subject, complaint, exc_info=unexpected)
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)
            else:
                if complaint is not None:
                    log.info("%s: in order again", subject)
                complaint = None
                await asyncio.sleep(seconds and seconds - loop.time() % seconds)
