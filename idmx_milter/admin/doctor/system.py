"""Postfix, the daemons and the files, as the accounts that use them see them."""

import os
import pwd
import socket
import stat
from collections.abc import Iterator
from functools import partial

from idmx_milter.admin import accounts, layout, systemd
from idmx_milter.admin.container import switch
from idmx_milter.admin.doctor.finding import (
    RUN_SETUP,
    Finding,
    Subject,
    as_account,
    error,
    ok,
    or_ok,
)
from idmx_milter.admin.suitability import version_fault, version_of
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings import names

# Each socket, its daemon, what to say to it and how its answer starts.
_SOCKETS = (
    (names.MILTER_SOCKET, "milter", b"\0\0\0\x0dO\0\0\0\x06\0\0\x01\xff\0\x1f\xff\xff", b"\0\0"),
    (names.LMTP_SOCKET, "milter", b"", b"220 "),
    (names.POLICY_SOCKET, "policy", b"get doctor@doctor.invalid\r\n", b"END\r\n"),
)


def postfix_runs(subject: Subject) -> Iterator[Finding]:
    if fault := version_fault(version := version_of(subject.postfix)):
        yield error(fault, "run 'postfix-idmx setup --undo', or upgrade to Postfix 3.7 or later")
    elif subject.postfix.is_running():
        yield ok(f"Postfix {version} is running")
    else:
        yield error("Postfix is not running", "start it")


def permissions(subject: Subject) -> list[Finding]:
    return or_ok(
        _permission_faults(subject), "directories and keys have the right owners and modes"
    )


def _permission_faults(subject: Subject) -> Iterator[Finding]:
    config = subject.config
    for directory in layout.directories(config, subject.settings):
        if not directory.path.is_dir():
            yield error(f"{directory.path} is missing", RUN_SETUP)
            continue
        found = directory.path.stat()
        wanted = (directory.mode, directory.owner, directory.group)
        if (stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid) != wanted:
            owner = pwd.getpwuid(directory.owner).pw_name
            yield error(
                f"{directory.path} should be mode {directory.mode:o}, owned by {owner}", RUN_SETUP
            )
    for key in config.signing.key_files:
        if key.path.exists() and key.path.stat().st_mode & stat.S_IRWXO:
            yield error(
                f"every user can read {key.path}", f"chmod o= {key.path}, then rotate the key"
            )
    for account in filter(accounts.find, (accounts.SENDER, accounts.BRIDGE)):
        yield from as_account(account, partial(_reads_configuration, account), subject)


def _reads_configuration(account: str, subject: Subject) -> Iterator[Finding]:
    path = subject.config.path
    if not os.access(path, os.R_OK):
        yield error(f"the user {account} cannot read {path}", f"chmod a+r {path}")


def start_remedy(config: Config, daemon: str) -> str:
    if switch.manages(config):
        return "postfix-idmx container restart"
    return systemd.start_command(config, daemon)


def sockets(subject: Subject) -> list[Finding]:
    faults = as_account(subject.settings["mail_owner"], _socket_faults, subject)
    return or_ok(faults, "Postfix reaches the milter, the transport and the policy daemon")


def _socket_faults(subject: Subject) -> Iterator[Finding]:
    for path, daemon, question, expected in _SOCKETS:
        start = start_remedy(subject.config, daemon)
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(3)
            try:
                link.connect(str(subject.settings.queue_directory / path))
                link.sendall(question)
                answer = link.recv(200)
            except PermissionError:
                yield error(
                    f"Postfix may not open {path}", f"{RUN_SETUP}, then restart the {daemon}"
                )
            except TimeoutError:
                yield error(f"the {daemon} daemon does not answer at {path}", "restart it")
            except OSError:
                yield error(f"the {daemon} daemon is not listening at {path}", start)
            else:
                if not answer.startswith(expected):
                    yield error(f"{path} answers {answer!r}", "see the mail log for the cause")
