"""Postfix's queue, through postqueue(1)."""

import asyncio
import json
import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TypeVar

from idmx_milter.postfix.settings.instance import Postfix, PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot, SnapshotWatcher
from idmx_milter.postfix.settings.syntax import seconds
from idmx_milter.postfix.settings.values import Settings

log = logging.getLogger(__name__)
T = TypeVar("T")

# Words in the reason for a delay. The second is what a failed lookup of a route leaves.
AT_OUR_TRANSPORT = "[idmx/"
LOOKUP_FAILED = "address resolver failure"
_READ_AT_ONCE = 500
_LISTING_TIMEOUT = 120
_RETRIES_AT_ONCE = 3


@dataclass(frozen=True)
class Queued:
    queue_id: str
    queue: str  # deferred, active, hold, incoming or maildrop
    sender: str
    arrived: int
    recipients: list[tuple[str, str]]  # each address, and why it was last delayed


def can_list(settings: Settings) -> bool:
    """Without showq(8), each try would have postqueue log that the mail system is down."""
    return settings.service(settings["showq_service_name"]) is not None


def list_queue(postfix: Postfix) -> Iterator[Queued]:
    for line in filter(None, postfix.run("postqueue", "-j", timeout=_LISTING_TIMEOUT).split("\n")):
        try:
            entry = json.loads(line, strict=False)
        except ValueError:
            raise PostfixError("postqueue -j printed a line that is not JSON") from None
        recipients = [(to["address"], to.get("delay_reason", "")) for to in entry["recipients"]]
        yield Queued(
            entry["queue_id"],
            entry["queue_name"],
            entry["sender"],
            entry["arrival_time"],
            recipients,
        )


def retry_now(postfix: Postfix, queue_id: str) -> None:
    """Has no effect on a message that is active, on hold or gone."""
    postfix.run("postqueue", "-i", queue_id, timeout=10)


def is_bound_for(postfix: Postfix, transport: str) -> bool:
    return any(bound_for(postfix, transport))


def bound_for(postfix: Postfix, transport: str) -> Iterator[str]:
    """The IDs of the messages that name `transport`, or a clone of it, as their content filter."""
    queue_ids = [message.queue_id for message in list_queue(postfix) if message.queue != "maildrop"]
    for start in range(0, len(queue_ids), _READ_AT_ONCE):
        yield from _bound_among(queue_ids[start : start + _READ_AT_ONCE], postfix, transport)


def _bound_among(queue_ids: list[str], postfix: Postfix, transport: str) -> Iterator[str]:
    """One postcat for many, halved until it is known which are meant or have just left."""
    try:
        if f"\ncontent_filter: {transport}" not in postfix.run("postcat", "-qe", *queue_ids):
            return
    except PostfixError:
        if not queue_ids[1:]:
            return
    if half := len(queue_ids) // 2:
        yield from _bound_among(queue_ids[:half], postfix, transport)
        yield from _bound_among(queue_ids[half:], postfix, transport)
    else:
        yield queue_ids[0]


class Postqueue:
    """For a daemon. What Postfix forbids it, it does not ask again until the settings change."""

    def __init__(self, watcher: SnapshotWatcher) -> None:
        self._watcher = watcher
        self._forbidden_under: dict[str, PostfixSnapshot] = {}

    @property
    def longest_backoff(self) -> float:
        return seconds(self._watcher.snapshot.settings["maximal_backoff_time"], "s")

    async def read(self, digest: Callable[[Iterator[Queued]], T]) -> T | None:
        """None if the queue cannot be listed. `digest` runs in a thread."""
        now = await self._watcher.current()
        if self._forbidden_under.get("list") is now or not can_list(now.settings):
            return None
        return await self._run("list", lambda: digest(list_queue(now.postfix)))

    async def may_retry(self) -> bool:
        """`postqueue -i` would send the mail that the operator has paused."""
        now = await self._watcher.current()
        return self._forbidden_under.get("retry") is not now and not now.deferred_transports

    async def retry(self, queue_ids: Collection[str]) -> None:
        def retry_each() -> None:
            for queue_id in left:
                retry_now(self._watcher.postfix, queue_id)

        left = iter(list(queue_ids))
        threads = range(min(len(queue_ids), _RETRIES_AT_ONCE))
        await asyncio.gather(*(self._run("retry", retry_each) for _ in threads))

    async def _run(self, action: str, work: Callable[[], T]) -> T | None:
        asked_under = self._watcher.snapshot
        try:
            return await asyncio.to_thread(work)
        except PostfixError as error:
            if "is not allowed to" not in str(error):
                raise
            log.info("doing without: %s", error)
            self._forbidden_under[action] = asked_under
            return None
