"""Carries the border's record over a new start of the container.

The stack writes Postfix's files anew, so the record would begin again, and all queued mail would
go by SMTP. That is needed only if Postfix has run without the rule meanwhile, as in the stock
image. Each start of Postfix makes its sockets anew, so a hard link to one names a run.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from idmx_milter.admin import accounts
from idmx_milter.postfix.border import record
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.values import Settings

_LONGEST_START = 600


@contextlib.contextmanager
def carrying_record(postfix: Postfix) -> Iterator[None]:
    """Around the wiring of a Postfix that is stopped."""
    settings = postfix.settings()
    path, earlier = record.record_path(settings), None
    with contextlib.suppress(FileNotFoundError):
        if _link(settings).samefile(_socket(settings)):
            earlier = accounts.call_as(accounts.SENDER, record.read_record, path)
    forget_run(settings)
    yield
    if earlier and earlier.by_setup and earlier.since is not None:
        carried = replace(earlier, edition=record.edition_of(postfix.config_dir))
        accounts.call_as(accounts.SENDER, record.write_record, path, carried)


def note_this_run(postfix: Postfix) -> None:
    """Of a wired Postfix. If that is about to start, a child waits, and ends with the container."""
    settings = postfix.settings()
    forget_run(settings)
    if postfix.is_running():
        os.link(_socket(settings), _link(settings))
        return
    _socket(settings).unlink(missing_ok=True)
    if os.fork():
        return
    try:
        os.closerange(0, 1024)  # or whoever reads our output would wait for the child too
        deadline = time.monotonic() + _LONGEST_START
        while not _socket(settings).exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        os.link(_socket(settings), _link(settings))
    finally:
        os._exit(0)


def forget_run(settings: Settings) -> None:
    _link(settings).unlink(missing_ok=True)


def _socket(settings: Settings) -> Path:
    return settings.queue_directory / "public" / settings["cleanup_service_name"]


def _link(settings: Settings) -> Path:
    return settings.queue_directory / "public" / "idmx-wired-run"
