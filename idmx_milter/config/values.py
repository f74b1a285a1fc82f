"""Readers for single values. Each raises ValueError with the likely mend."""

import ipaddress
import re
from collections.abc import Callable
from typing import TypeVar

from idmx_milter.config.model import WILDCARD, Network
from idmx_milter.protocol.domain import Domain, typed_domain
from idmx_milter.runtime.listen import Listen

T = TypeVar("T")
Word = TypeVar("Word", bound=str)

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(
    r"([0-9]{1,9}(?:\.[0-9]+)?) *(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?)"
)


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise ValueError("expected one line of text in quotes")
    return value.strip()


def boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("expected true or false, without quotes")
    return value


def integer(least: int, most: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"expected a whole number from {least} to {most}, without quotes")
        return value

    return read


def choice(*words: Word) -> Callable[[object], Word]:
    def read(value: object) -> Word:
        for word in words:
            if isinstance(value, str) and value.strip().lower() == word:
                return word
        raise ValueError("expected " + " or ".join(f'"{word}"' for word in words))

    return read


def duration(value: object) -> float:
    match = _DURATION.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if not match:
        raise ValueError('expected a number with a unit, such as "90s", "30m" or "2h"')
    return float(match[1]) * _SECONDS[match[2][0]]


def domain(value: object) -> Domain:
    name = text(value)
    if name.startswith((".", "*")):
        raise ValueError(f"'{name}' is a pattern; name each domain in full")
    return typed_domain(name)


def domain_or_parent(value: object) -> str:
    """`.example.net` and `*.example.net` stand for its subdomains, and keep the dot."""
    name = text(value)
    if name.startswith((".", "*.")):
        return f".{typed_domain(name.partition('.')[2])}"
    return typed_domain(name)


def signing_name(value: object) -> Domain:
    return WILDCARD if text(value) == WILDCARD else domain(value)


def network(value: object) -> Network:
    written = text(value)
    try:
        return ipaddress.ip_network(written.replace("[", "").replace("]", ""), strict=False)
    except ValueError:
        raise ValueError(f"'{written}' is not a network such as \"10.0.0.0/8\"") from None


def listen(value: object) -> Listen:
    try:
        host, _, port = text(value).rpartition(":")
        return Listen(str(ipaddress.ip_address(host.strip("[]"))), _port(port))
    except ValueError:
        raise ValueError('expected an IP address and a port, such as "[::]:443"') from None


def authority(value: object) -> str:
    """A host name and port, as `@authority` writes them (signing §2.3)."""
    if "/" in text(value):
        raise ValueError('expected a host name such as "idmx.example.org", not a URL')
    host, colon, port = text(value).partition(":")
    return f"{domain(host)}:{_port(port)}" if colon and _port(port) != 443 else domain(host)


def _port(written: str) -> int:
    if not written.isdecimal() or not 0 < int(written) < 65_536:
        raise ValueError(f"'{written}' is not a port")
    return int(written)


def list_of(read_item: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    def read(value: object) -> tuple[T, ...]:
        if not isinstance(value, list):
            raise ValueError('expected a list in brackets, such as ["a", "b"]')
        return tuple(read_item(item) for item in value)

    return read
