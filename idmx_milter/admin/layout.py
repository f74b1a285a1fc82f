"""The directories that the daemons need, and who owns them."""

import contextlib
import grp
import os
import pwd
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

from idmx_milter.admin import accounts
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.names import KEEPER_SOCKET
from idmx_milter.postfix.settings.values import Settings


@dataclass(frozen=True)
class Directory:
    path: Path
    mode: int
    owner: int
    group: int


def directories(config: Config, settings: Settings) -> list[Directory]:
    sender, bridge = _ids(accounts.SENDER), _ids(accounts.BRIDGE)
    needed = [_state_directory(config, settings)]
    postfix_group = pwd.getpwnam(settings["mail_owner"]).pw_gid
    if config.signing:
        needed.append(Directory(config.outbound_dir, 0o700, *sender))
        needed.append(Directory(settings.socket_directory, 0o2750, sender[0], postfix_group))
    if config.inbound:
        needed.append(Directory(config.inbound_dir, 0o700, *bridge))
        keeper = settings.queue_directory / KEEPER_SOCKET
        needed.append(Directory(keeper.parent, 0o2750, bridge[0], postfix_group))
    return needed


def _state_directory(config: Config, settings: Settings) -> Directory:
    """Root's and sticky: each account can make its own entries again, and replace no other's."""
    path = config.state_dir.resolve()
    if accounts.find(accounts.SENDER) or accounts.find(accounts.BRIDGE):
        return Directory(path, 0o1775, 0, grp.getgrnam(settings["setgid_group"]).gr_gid)
    return Directory(path, 0o755, 0, 0)


def make_directories(config: Config, postfix: Postfix, settings: Settings) -> None:
    for directory in directories(config, settings):
        if directory.owner:
            _evict_other_account(directory)
            _adopt_contents(directory)
        accounts.make_directory(directory.path, directory.mode, directory.owner, directory.group)


def _evict_other_account(directory: Directory) -> None:
    """After a wipe, one account could have taken the other's name. Nothing of it is adopted."""
    others = {_ids(name)[0] for name in (accounts.SENDER, accounts.BRIDGE)} - {0, directory.owner}
    with contextlib.suppress(FileNotFoundError):
        if directory.path.lstat().st_uid in others:
            aside = tempfile.mkdtemp(prefix="foreign-", dir=directory.path.parent)
            directory.path.rename(Path(aside, directory.path.name))
            print(f"Moved {directory.path}, which another account had made, into {aside}.")


def _adopt_contents(directory: Directory) -> None:
    """After a restore, in a new image, or after a stack's `chown -R` of Postfix's queue."""
    if not directory.path.exists() or directory.path.lstat().st_uid == directory.owner:
        return
    print(f"{directory.path} had other owners; mending that.")
    # The earlier owner may have left links, so none is followed, symbolic or hard.
    for _, folders, files, parent in os.fwalk(directory.path):
        for name in folders + files:
            found = os.stat(name, dir_fd=parent, follow_symlinks=False)
            if stat.S_ISDIR(found.st_mode) or found.st_nlink == 1:
                owner = directory.owner, directory.group
                os.chown(name, *owner, dir_fd=parent, follow_symlinks=False)


def _ids(name: str) -> tuple[int, int]:
    account = accounts.find(name)
    return (account.pw_uid, account.pw_gid) if account else (0, 0)
