"""Removes the files that releases up to 0.2.0 needed."""

import contextlib
import re
import shutil
from pathlib import Path

from idmx_milter.admin import accounts
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings.instance import Postfix, PostfixError

_LMDB = r"lmdb:([^\s,{}]+)"
_ROUTES_TABLE = re.compile(
    _LMDB + r"[\s,]+(?:unionmap:\{\s*pipemap:\{\s*inline:\{-=-\}|socketmap:unix:idmx/policy:)"
)


def remove_leftovers(config: Config, postfix: Postfix) -> None:
    """Without a table that its settings still name, Postfix would defer all mail."""
    settings = postfix.settings()
    overrides = (value for service in settings.services for value in service.options.values())
    text, sockets = (
        "\n".join([*settings.parameters.values(), *overrides]),
        settings.socket_directory,
    )
    named = {Path(settings.queue_directory, f"{n}.lmdb").resolve() for n in re.findall(_LMDB, text)}
    tables = (config.state_dir / "routes.lmdb", sockets / "restart.lmdb")
    unused = [table for table in tables if table.resolve() not in named]
    unused += [config.outbound_dir / name for name in ("routes.lmdb.replaced", "border.json")]
    unused.append(sockets / "policy.lock")
    if not (in_use := set(_ROUTES_TABLE.findall(text))):
        unused.append(sockets / "policy")
    for table in in_use:
        try:
            accounts.call_as(accounts.SENDER, _empty, postfix, f"lmdb:{table}")
            effect = "is now empty. New mail goes by SMTP"
        except PostfixError as error:
            effect = f"cannot be emptied ({error}). Postfix DEFERS MAIL"
        print(
            f"\nPostfix still names lmdb:{table}, which {effect} until it is"
            "\nwired anew, as 'Upgrading' in the changelog says."
        )
    accounts.call_as(accounts.SENDER, _remove, unused, sockets / "lane")


def _remove(files: list[Path], numbered_lanes: Path) -> None:
    for file in files:
        with contextlib.suppress(OSError):
            file.unlink()
    shutil.rmtree(numbered_lanes, ignore_errors=True)


def _empty(postfix: Postfix, table: str) -> None:
    """Its domains would lead Postfix to a socketmap that is no longer there."""
    rows = postfix.run("postmap", "-s", table, quiet_statuses=(0, 1)).splitlines()
    keys = [row.partition("\t")[0] for row in rows]
    postfix.run("postmap", "-d", "-", table, lines=keys, quiet_statuses=(0, 1))
