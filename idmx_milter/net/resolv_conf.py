"""resolv.conf(5) as glibc reads it: what it does not understand, it skips."""

import contextlib
import ipaddress
import re
import socket
from dataclasses import dataclass
from pathlib import Path

PATH = Path("/etc/resolv.conf")
_MOST_SERVERS = 3
_DIRECTIVE = re.compile(r"(?m)^(nameserver|options)[ \t]+(\S.*)")
_TIMEOUT = re.compile(r"timeout:([0-9]{0,9})")


@dataclass(frozen=True)
class ResolvConf:
    servers: tuple[str, ...]
    timeout: int  # for one server
    tcp_only: bool


def read() -> bytes:
    try:
        return PATH.read_bytes()
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        return b""


def parse(content: bytes) -> ResolvConf:
    servers, timeout, tcp_only = [], 5, False
    for directive, rest in _DIRECTIVE.findall(content.decode("ascii", "replace")):
        if directive == "options":
            for option in rest.split():
                if match := _TIMEOUT.match(option):
                    timeout = max(int(match[1] or 0), 1)
                tcp_only = tcp_only or option.startswith("use-vc")
        elif address := _address(rest.split()[0]):
            servers.append(address)
    return ResolvConf(tuple(servers[:_MOST_SERVERS]) or ("127.0.0.1",), timeout, tcp_only)


def _address(word: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return socket.inet_ntoa(socket.inet_aton(word))  # which takes 127.1 too
    bare, _, scope = word.partition("%")
    try:
        address = ipaddress.IPv6Address(bare)
    except ValueError:
        return None
    return f"{address}%{scope}" if scope and address.is_link_local else str(address)
