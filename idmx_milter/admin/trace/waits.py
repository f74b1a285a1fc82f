"""Whether mail is still in the queue, and what comes next. No daemon is asked."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from idmx_milter.admin.trace.addresses import folded
from idmx_milter.admin.trace.events import Kind
from idmx_milter.admin.trace.timeline import Result
from idmx_milter.config.model import Config
from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.delivery.outlook import Outlook, outlook
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.runtime.database import open_read_only
from idmx_milter.runtime.errors import OperatorError

AT_REST = ("deferred", "hold")
# Twice, since a file may move to a queue that has just been looked at.
_QUEUES = ("incoming", "active", *AT_REST) * 2


class QueueFile(NamedTuple):
    queue: str
    modified: float  # qmgr(8) dates a deferred file to its next attempt


@dataclass(frozen=True)
class Wait:
    why: str
    next_step: str
    due: float | None = None
    smtp_from: float | None = None
    shares_outage: str | None = None  # the endpoint that another message tries for this one


def find_queue_file(settings: Settings, queue_id: str) -> QueueFile | None:
    """Unlike `postqueue -j`, it takes no longer in a long queue."""
    hashed, depth = settings.items("hash_queue_names"), int(settings["hash_queue_depth"])
    for queue in _QUEUES:
        pattern = "?/" * depth * (queue in hashed) + queue_id
        for file in (settings.queue_directory / queue).glob(pattern):
            with contextlib.suppress(FileNotFoundError):
                return QueueFile(queue, file.stat().st_mtime)
    return None


class Waits:
    def __init__(self, config: Config, settings: Settings, results: Collection[Result]) -> None:
        self.unread: list[str] = []
        self._outlooks: dict[tuple[str, str], Outlook] = {}
        self._files: dict[str, QueueFile | None] = {}
        queue_ids = {r.copy.queue_id for r in results if not (r.is_final or r.copy.has_end)}
        if not queue_ids:
            return
        if not os.access(settings.queue_directory / "deferred", os.R_OK):
            self.unread.append("Postfix's queue; run it as root")
            return
        self._files = {queue_id: find_queue_file(settings, queue_id) for queue_id in queue_ids}
        try:
            self._read_ledger(config, queue_ids)
        except (OSError, sqlite3.Error, OperatorError) as error:
            self.unread.append(f"{schema.ledger_path(config)}: {error}")

    def of(self, result: Result) -> Wait | None:
        """None if it is not known to be in the queue."""
        file = self._files.get(result.copy.queue_id)
        if result.is_final or result.copy.has_end or not file:
            return None
        if file.queue == "hold":
            return Wait("it is on hold", "none until 'postsuper -H' releases it")
        why = result.event.text if result.event.kind is Kind.DEFERRED else "it has not been tried"
        if ours := self._outlooks.get((result.copy.queue_id, folded(result.address))):
            return Wait(why, ours.step, ours.due, ours.smtp_from, ours.shares_outage or None)
        if file.queue == "deferred":
            return Wait(why, "retry", file.modified)
        return Wait(why, "delivery, as soon as Postfix gets to it")

    def _read_ledger(self, config: Config, queue_ids: Collection[str]) -> None:
        if not (connection := open_read_only(schema.ledger_path(config), schema.MIGRATIONS)):
            return
        with contextlib.closing(connection):
            for delivery in schema.waiting(connection, queue_ids):
                for name, recipient in delivery.recipients.items():
                    if not recipient.finished:
                        self._outlooks[delivery.queue_id, folded(name)] = outlook(
                            delivery, name, config.outbound.schedule, time.time()
                        )
