"""The file of the routes table: judged by a real lookup, and replaced by rename. All blocks."""

import os
import sqlite3
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path

from idmx_milter.config.model import Config
from idmx_milter.postfix.settings.instance import Postfix, PostfixError
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.domain import Domain, spellings

# Postfix opens this empty table, and no lookup reaches it. See `restart_readers`.
_RESTART_TABLE = "idmx/restart"
RESTART_ENTRY = f"pipemap:{{inline:{{-=-}},lmdb:{_RESTART_TABLE}}}"  # no domain is "-"
RESTART_TAKES = 11  # seconds; trivial-rewrite looks at its tables every ten

_READ_TIMEOUT = 20


class DamagedTable(PostfixError):
    pass


def entries(domains: Iterable[Domain]) -> list[str]:
    return [f"{spelling} {domain}" for domain in domains for spelling in spellings(domain)]


def stored_domains(connection: sqlite3.Connection) -> set[Domain]:
    """Those that the table must hold."""
    return {row[0] for row in connection.execute("SELECT domain FROM routes WHERE listed")}


def routes_file(config: Config) -> Path:
    return config.state_dir / "routes.lmdb"


def restart_file(settings: Settings) -> Path:
    return settings.queue_directory / f"{_RESTART_TABLE}.lmdb"


def restart_readers(postfix: Postfix, settings: Settings) -> None:
    """Ends what Postfix's processes remember of a failure, without the root that a reload takes.

    A trivial-rewrite that started without the routes table never opens it, and an smtpd keeps a
    failed lookup for as long as it runs. Both end when a table that they have open is replaced.
    """
    replace(postfix, restart_file(settings), [])


def require(path: Path) -> None:
    try:
        found = path.lstat()
    except FileNotFoundError:
        raise DamagedTable("it is missing") from None
    if not stat.S_ISREG(found.st_mode):
        raise DamagedTable("it is not a file")
    if not found.st_size:
        raise DamagedTable("it is empty")


def read(postfix: Postfix, path: Path) -> set[Domain]:
    """Has Postfix look up every entry, as one lookup would touch only a few pages."""
    require(path)
    try:
        listing = postfix.run(
            "postmap", "-s", _name(path), quiet_statuses=(0, 1), timeout=_READ_TIMEOUT
        )
    except PostfixError as error:
        postfix.run("postmap", "-q", "key", "static:value")  # raises if the table is not to blame
        raise DamagedTable(f"a lookup fails: {error}") from None
    return {Domain(line.rpartition("\t")[2]) for line in listing.splitlines()}


def replace(
    postfix: Postfix, path: Path, domains: Iterable[Domain], owner: tuple[int, int] = (-1, -1)
) -> None:
    """Postfix finds the old file or the whole new one, never a part."""
    with tempfile.TemporaryDirectory(prefix=".new-", dir=path.parent) as workshop:
        new = Path(workshop, path.name)
        source = "".join(f"{line}\n" for line in entries(domains))
        new.with_suffix("").write_text(source, encoding="utf-8")
        postfix.run("postmap", "-r", _name(new))
        os.chown(new, *owner)
        new.chmod(0o644)
        new.rename(path)


def _name(path: Path) -> str:
    return f"lmdb:{path.with_suffix('')}"
