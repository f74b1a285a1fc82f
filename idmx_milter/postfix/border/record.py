"""Since when the rule has been in force. Mail from before that has no mark, whoever sent it.

The record is about the queue, so it lies in the queue directory and outlives a lost `state_dir`.
"""

import hashlib
import json
import math
import os
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from idmx_milter.postfix.border.sessions import open_sessions
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.values import Settings


@dataclass(frozen=True)
class BorderRecord:
    edition: str  # of Postfix's files, when the rule was last seen in them
    by_setup: bool  # so Postfix had been reloaded before the sessions were noted
    sessions: frozenset[str]  # from before the rule, and still open
    since: int | None  # None until those have ended
    backlog: frozenset[str] | None  # None until the queue has been listed, if it must be


def edition_of(config_dir: Path) -> str:
    """It changes whenever the files are written: the rule may have been out and put back."""
    digest = hashlib.sha256()
    for path in (config_dir / "main.cf", config_dir / "master.cf"):
        digest.update(b"%d\n%s" % (path.stat().st_mtime_ns, path.read_bytes()))
    return digest.hexdigest()


def begin(snapshot: PostfixSnapshot, edition: str, dated: bool, by_setup: bool) -> BorderRecord:
    """For a rule that may have come into force only now. Blocks for up to a second.

    `dated` says that all queued mail shows its date in a Received field.
    """
    backlog: frozenset[str] | None = frozenset() if dated else None
    begun = BorderRecord(edition, by_setup, open_sessions(snapshot), None, backlog)
    return without_ended_sessions(begun, snapshot)


def without_ended_sessions(record: BorderRecord, snapshot: PostfixSnapshot) -> BorderRecord:
    """Blocks for up to a second."""
    if sessions := record.sessions and record.sessions & open_sessions(snapshot):
        return replace(record, sessions=sessions)
    # A Received field has whole seconds, so later mail must not share one with earlier mail.
    since = math.floor(now := time.time()) + 1
    time.sleep(since - now)
    return replace(record, sessions=frozenset(), since=since)


def record_path(settings: Settings) -> Path:
    return settings.socket_directory / "border.json"


def read_record(path: Path) -> BorderRecord | None:
    """None if it is missing or damaged. All queued mail then counts as old."""
    try:
        stored = BorderRecord(**json.loads(path.read_text()))
        return replace(
            stored,
            edition=str(stored.edition),
            sessions=frozenset(stored.sessions),
            since=None if stored.since is None else int(stored.since),
            backlog=None if stored.backlog is None else frozenset(stored.backlog),
        )
    except (OSError, ValueError, TypeError):
        return None


def write_record(path: Path, record: BorderRecord) -> None:
    draft = path.with_suffix(f".{os.getpid()}")  # setup and the milter both write it
    draft.write_text(json.dumps(asdict(record), default=sorted))
    draft.replace(path)
