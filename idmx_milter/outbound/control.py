"""The socket by which `discover` has the running daemon do its work, as the routes' only writer."""

import asyncio
import json
import socket
import sqlite3
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from idmx_milter.protocol.domain import Domain, parse_domain
from idmx_milter.runtime.errors import OperatorError

_SOCKET = "control"
_TIMEOUT = 180  # DNS, Postfix's tables and up to eight endpoints may each be silent

Explain = Callable[[Domain, bool], Awaitable[dict[str, Any]]]


async def serve_control(directory: Path, explain: Explain) -> asyncio.Server:
    """One line of JSON each way. The daemon's umask keeps the socket to its own user."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            name, drop_pin = json.loads(await reader.readline())
            reply = await explain(parse_domain(name), drop_pin)
        except (OperatorError, OSError, ValueError, sqlite3.Error) as error:
            reply = {"error": str(error)}
        writer.write(json.dumps(reply).encode() + b"\n")
        writer.close()

    (directory / _SOCKET).unlink(missing_ok=True)
    return await asyncio.start_unix_server(answer, directory / _SOCKET)


def ask_daemon(
    directory: Path, domain: Domain, drop_pin: bool, timeout: float = _TIMEOUT
) -> dict[str, Any] | None:
    """None if no daemon is listening."""
    with socket.socket(socket.AF_UNIX) as link, link.makefile("rb") as replies:
        link.settimeout(timeout)
        try:
            link.connect(str(directory / _SOCKET))
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        link.sendall(json.dumps([domain, drop_pin]).encode() + b"\n")
        try:
            line = replies.readline()
        except TimeoutError:
            raise OperatorError(f"{domain}: the lookup took more than {timeout:g} s") from None
    reply: dict[str, Any] = json.loads(line or '{"error": "the milter stopped"}')
    if "error" in reply:
        raise OperatorError(f"{domain}: {reply['error']}")
    return reply
