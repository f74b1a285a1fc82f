"""The system accounts that the Debian package brings. Without them all runs as one user."""

import multiprocessing
import os
import pwd
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

SENDER = "postfix-idmx"  # the milter and the policy daemon
BRIDGE = "postfix-idmx-bridge"


def find(name: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        return None


def make_directory(path: Path, mode: int, owner: int = -1, group: int = -1) -> None:
    """Sets the exact mode whatever the umask, and follows no link that a daemon left."""
    if not path.parent.exists():
        make_directory(path.parent, 0o755)
    path.mkdir(exist_ok=True)
    descriptor = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        os.fchown(descriptor, owner, group)
        os.fchmod(descriptor, mode)
    finally:
        os.close(descriptor)


def become_owner_of(path: Path) -> None:
    """Drops root, so that what a command writes and sees is what the daemon would."""
    owner = path.stat().st_uid
    if os.geteuid() == 0 and owner != 0:
        become(pwd.getpwuid(owner))


def become(account: pwd.struct_passwd) -> None:
    os.initgroups(account.pw_name, account.pw_gid)
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)


def call_as(name: str, function: Callable[..., T], *arguments: object) -> T:
    """Calls it with the rights of one account; as root if there is no such account."""
    if not (account := find(name)):
        return function(*arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), become, (account,)) as child:
        return child.submit(function, *arguments).result()
