"""Removes the files that releases up to 0.2.0 needed."""

import contextlib
import shutil
from pathlib import Path

from idmx_milter.admin import accounts
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings.instance import Postfix, PostfixError


def remove_leftovers(config: Config, postfix: Postfix) -> None:
    """Without a table that its settings still name, Postfix would defer all mail."""
    settings = postfix.settings()
    named = " ".join([*settings.parameters.values(), *map(str, settings.services)])
    table, sockets = config.state_dir / "routes", settings.socket_directory
    unused = [config.outbound_dir / "routes.lmdb.replaced", sockets / "policy.lock"]
    if "lmdb:idmx/restart" not in named:
        unused.append(sockets / "restart.lmdb")
    if f"lmdb:{table}" not in named:
        unused.append(table.with_suffix(".lmdb"))
    else:
        accounts.call_as(accounts.SENDER, _empty, postfix, table)
        print(
            f"\ntransport_maps still names lmdb:{table}, which is now empty, so all mail goes by"
            " SMTP.\nWire Postfix anew, as 'Upgrading' in the changelog says."
        )
    accounts.call_as(accounts.SENDER, _remove, unused, sockets / "lane")


def _remove(files: list[Path], numbered_lanes: Path) -> None:
    for file in files:
        with contextlib.suppress(OSError):
            file.unlink()
    shutil.rmtree(numbered_lanes, ignore_errors=True)


def _empty(postfix: Postfix, table: Path) -> None:
    """Its domains would lead Postfix to a socketmap that is no longer there."""
    with contextlib.suppress(PostfixError):
        rows = postfix.run("postmap", "-s", f"lmdb:{table}", quiet_statuses=(0, 1)).splitlines()
        keys = [row.partition("\t")[0] for row in rows]
        postfix.run("postmap", "-d", "-", f"lmdb:{table}", lines=keys, quiet_statuses=(0, 1))
