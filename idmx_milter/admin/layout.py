"""The directories that the daemons need, and who owns them."""

import os
import pwd
from dataclasses import dataclass
from pathlib import Path

from idmx_milter.admin import accounts
from idmx_milter.config.model import Config
from idmx_milter.postfix.instance import Postfix
from idmx_milter.postfix.settings import Settings


@dataclass(frozen=True)
class Directory:
    path: Path
    mode: int
    owner: int
    group: int


def directories(config: Config, settings: Settings) -> list[Directory]:
    sender, bridge = _ids(accounts.SENDER), _ids(accounts.BRIDGE)
    needed = []
    if config.signing:
        postfix_group = pwd.getpwnam(settings["mail_owner"]).pw_gid
        needed.append(Directory(config.outbound_dir, 0o700, *sender))
        needed.append(Directory(settings.socket_directory, 0o2750, sender[0], postfix_group))
    if config.inbound:
        needed.append(Directory(config.inbound_dir, 0o700, *bridge))
    return needed


def routes_file(config: Config) -> Path:
    return config.state_dir / "routes.lmdb"


def make_directories(config: Config, postfix: Postfix, settings: Settings) -> None:
    if not config.state_dir.exists():
        # Root owns it, so that neither account can replace the other's directory.
        accounts.make_directory(config.state_dir, 0o755)
    for directory in directories(config, settings):
        accounts.make_directory(directory.path, directory.mode, directory.owner, directory.group)
    if config.signing:
        table = routes_file(config)
        if not table.exists():
            postfix.run("postmap", "-i", config.routes_table)
        os.chown(table, *_ids(accounts.SENDER))
        table.chmod(0o644)


def _ids(name: str) -> tuple[int, int]:
    account = accounts.find(name)
    return (account.pw_uid, account.pw_gid) if account else (0, 0)
