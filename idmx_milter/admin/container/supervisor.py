"""The daemons, under a supervisord of their own: a stack's may stop when any program ends."""

import base64
import contextlib
import http.client
import os
import socket
import subprocess
import time
import xmlrpc.client
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from idmx_milter.postfix.settings import names
from idmx_milter.postfix.sockets import listening_process
from idmx_milter.runtime.errors import OperatorError

CONFIGURATION = Path("/opt/postfix-idmx/supervisord.conf")
PROGRAMS = ("milter", "policy", "certificate", "bridge")  # in the order to start them
_CONTAINER_LOG = Path("/proc/1/fd/1")
_CONTROL = "/run/postfix-idmx.sock"
_LOGIN = ("Authorization", f"Basic {base64.b64encode(b'idmx:idmx').decode()}")  # no secret
_SOCKETS = {
    "milter": names.LMTP_SOCKET,
    "policy": names.POLICY_SOCKET,
    "bridge": names.KEEPER_SOCKET,
}
_AT_REST = ("STOPPED", "EXITED", "FATAL")
_START_TIME = 20


@dataclass(frozen=True)
class _Process:
    name: str
    pid: int
    state: str


def serving(program: str, queue_directory: Path) -> int | None:
    """The ID of its process, if that runs and Postfix can reach it."""
    pids = [process.pid for process in _processes(program) if process.pid]
    if pids and program in _SOCKETS:
        listener = listening_process(queue_directory / _SOCKETS[program])
        return listener if listener in pids else None
    return next(iter(pids), None)


def restart(program: str, queue_directory: Path) -> bool:
    """Returns whether it came up. If not, supervisord keeps trying."""
    if not _processes(program):
        _launch()
    if program != "policy":  # that has a spare process, which takes over without a gap
        stop(program)
    *others, spare = sorted(_processes(program), key=lambda process: process.state in _AT_REST)
    _stop(spare)
    earlier = serving(program, queue_directory)
    try:
        _call("startProcess", spare.name, False)
    except xmlrpc.client.Fault as fault:
        raise OperatorError(f"supervisord cannot start it: {fault.faultString}") from None
    deadline = time.monotonic() + _START_TIME
    while serving(program, queue_directory) in (None, earlier):
        failed = any(p.name == spare.name and not p.pid for p in _processes(program))
        if failed or time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    for process in others:
        _stop(process)
    return True


def reload(program: str) -> None:
    if program in _SOCKETS:
        _call("signalProcessGroup", program, "HUP")


def stop(program: str) -> None:
    for process in _processes(program):
        _stop(process)


def _stop(process: _Process) -> None:
    with contextlib.suppress(xmlrpc.client.Fault):  # it is not running
        _call("stopProcess", process.name)


def _processes(program: str) -> list[_Process]:
    """None while supervisord is not running."""
    try:
        listed = _call("getAllProcessInfo")
    except (FileNotFoundError, ConnectionError):
        return []
    return [
        _Process(f"{program}:{entry['name']}", entry["pid"], entry["statename"])
        for entry in listed
        if entry["group"] == program
    ]


def _launch() -> None:
    """It keeps the container's log open: once Postfix is process 1, nobody can open that."""
    log = _CONTAINER_LOG if os.access(_CONTAINER_LOG, os.W_OK) else Path(os.devnull)
    with log.open("ab") as output:
        supervisord = subprocess.Popen(
            ["supervisord", "--configuration", CONFIGURATION],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    deadline = time.monotonic() + _START_TIME
    while not _processes(PROGRAMS[0]):
        if supervisord.poll() is not None or time.monotonic() > deadline:
            raise OperatorError("supervisord did not start; the container's log tells why")
        time.sleep(0.1)


def _call(method: str, *arguments: object) -> Any:
    with xmlrpc.client.ServerProxy("http://localhost", _UnixTransport(headers=[_LOGIN])) as server:
        return getattr(server.supervisor, method)(*arguments)


class _UnixTransport(xmlrpc.client.Transport):
    def make_connection(self, host: object) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(_CONTROL)
        return connection
