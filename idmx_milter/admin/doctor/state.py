"""The sender's stored state, and the disk that it is on."""

import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from idmx_milter.admin import accounts
from idmx_milter.admin.doctor.finding import Finding, Subject, as_account, error, or_ok, warning
from idmx_milter.discovery import store
from idmx_milter.outbound.delivery import schema
from idmx_milter.runtime.recovery import damage_in, note_path

_MIB = 1024 * 1024
_FULL, _NEARLY_FULL = _MIB, 100 * _MIB


def state(subject: Subject) -> list[Finding]:
    faults = as_account(accounts.SENDER, _state_faults, subject)
    return or_ok(faults, "the databases are sound, and their disk has room")


def _state_faults(subject: Subject) -> Iterator[Finding]:
    config = subject.config
    if not config.outbound_dir.is_dir():
        return  # the check of permissions reports it
    if (free := shutil.disk_usage(config.outbound_dir).free) < _FULL:
        yield error(
            f"the disk of {config.outbound_dir} is full, so IDMX mail waits", "free some space"
        )
    elif free < _NEARLY_FULL:
        yield warning(
            f"the disk of {config.outbound_dir} has only {free // _MIB} MiB left",
            "free some space; a large message needs room there while it is sent",
        )
    databases = schema.ledger_path(config), store.store_path(config)
    for path in databases:
        try:
            damage = path.exists() and damage_in(path)
        except sqlite3.Error as failure:
            yield error(f"{path} cannot be opened: {failure}", unopened_remedy(path))
            continue
        if damage:
            yield error(
                f"{path} is damaged: {damage}",
                "restart the milter, which replaces the file and keeps the old one",
            )
    for path in databases:
        yield from replacement(config.outbound_dir / path.name)


def replacement(database: Path) -> Iterator[Finding]:
    if (note := note_path(database)).exists():
        mend = f"see 'Damaged files' in docs/troubleshooting.md, then delete {note}"
        yield warning(note.read_text().strip(), mend)


def unopened_remedy(path: Path) -> str:
    return f"make {path}* plain files of the owner of {path.parent}, then restart the daemon"
