"""Netstrings, the framing of socketmap_table(5). No I/O."""

import re
from collections.abc import Iterator

MAX_LENGTH = 100_000  # Postfix's own limit
_LENGTH = re.compile(rb"([0-9]{0,6})(:|\Z)")


class NetstringError(ValueError):
    pass


def encode(payload: bytes) -> bytes:
    return b"%d:%s," % (len(payload), payload)


class NetstringParser:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        buffer = self._buffer
        buffer += data
        while buffer:
            match = _LENGTH.match(bytes(buffer[:7]))
            if not match or not match[1] or int(match[1]) > MAX_LENGTH:
                raise NetstringError(f"expected a length of at most {MAX_LENGTH} and a colon")
            end = match.end() + int(match[1])
            if not match[2] or len(buffer) <= end:
                return
            if buffer[end] != ord(","):
                raise NetstringError("expected a comma")
            payload = bytes(buffer[match.end() : end])
            del buffer[: end + 1]
            yield payload
