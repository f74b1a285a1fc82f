"""What a check reports, and what it works from."""

import enum
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from idmx_milter.admin import accounts
from idmx_milter.admin.doctor import access
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.runtime.errors import OperatorError

RUN_SETUP = "run 'postfix-idmx setup'"
_SHOWN = 2  # findings of one kind


class Level(enum.StrEnum):
    OK = "ok"
    NOTE = "note"
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True)
class Finding:
    level: Level
    message: str
    mend: str | None = None
    topic: str = ""


@dataclass(frozen=True)
class Subject:
    config: Config
    postfix: Postfix
    settings: Settings


Check = Callable[[Subject], Iterable[Finding]]


def ok(message: str) -> Finding:
    return Finding(Level.OK, message)


def note(message: str) -> Finding:
    return Finding(Level.NOTE, message)


def warning(message: str, mend: str) -> Finding:
    return Finding(Level.WARNING, message, mend)


def error(message: str, mend: str) -> Finding:
    return Finding(Level.ERROR, message, mend)


def or_ok(findings: Iterable[Finding], message: str) -> list[Finding]:
    return list(findings) or [ok(message)]


def condensed(findings: Iterable[Finding], where_to_look: str) -> list[Finding]:
    """The gravest few of one kind of finding, so that many domains do not fill the screen."""
    ranked = sorted(findings, key=lambda finding: -list(Level).index(finding.level))
    if len(rest := ranked[_SHOWN:]) <= 1:
        return ranked
    summary = Finding(rest[0].level, f"and {len(rest)} more like these", where_to_look)
    return [*ranked[:_SHOWN], summary]


def completed(check: Check, subject: Subject) -> list[Finding]:
    """A check that cannot finish is a finding too, and does not stop the others."""
    findings = []
    try:
        for finding in check(subject):
            findings.append(finding)  # one by one, so that those before a failure stay
    except (OperatorError, OSError, sqlite3.Error) as failure:
        mend = remedy_if_denied(str(failure), subject)
        findings.append(
            error(str(failure), mend or "mend that, then run doctor again for the rest")
        )
    except Exception as failure:
        findings.append(error(f"this check failed: {failure!r}", "please report that"))
    return findings


def remedy_if_denied(failure: str, subject: Subject) -> str | None:
    file, bridge = access.denied_file(failure), accounts.find(accounts.BRIDGE)
    if not file or file.is_relative_to(subject.config.outbound_dir.parent):
        return None  # our own state is no business of the group postfix
    return None if bridge and bridge.pw_uid == os.geteuid() else access.remedy(file)


def as_account(name: str, check: Check, subject: Subject) -> Iterator[Finding]:
    """Runs a check with the rights of one account; as root if there is no such account."""
    yield from accounts.call_as(name, completed, check, subject)
