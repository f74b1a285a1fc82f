"""One message's bytes: the header block in memory, the body in a spool."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from idmx_milter.runtime.spool import Spool

MAX_HEAD = 256 * 1024
LARGE = 1024 * 1024

_FIELD_START = re.compile(rb"\r\n(?![ \t])")


class MessageContent:
    """Call `feed` with the message in pieces of any size, then `finish`."""

    def __init__(self, spool_directory: Path) -> None:
        self.head = b""  # with the empty line that ends it
        self.head_too_long = False  # then all of the message is in `body`
        self.body = Spool(spool_directory)
        self.body_sha256 = b""
        self._fields: list[bytes] = []
        self._hash = hashlib.sha256()
        self._unsplit: bytearray | None = bytearray(b"\r\n")  # so that an empty head is found

    @property
    def size(self) -> int:
        return len(self.head) + self.body.size

    def feed(self, data: bytes) -> bool:
        """Whether this piece has made it large. Raises OSError when the disk is full."""
        if (unsplit := self._unsplit) is not None:
            searched = max(0, len(unsplit) - 3)
            unsplit += data
            end = unsplit.find(b"\r\n\r\n", searched, MAX_HEAD + 2)
            if end < 0 and len(unsplit) <= MAX_HEAD + 2:
                return False
            self.head_too_long = end < 0
            split = 2 if self.head_too_long else end + 4
            self.head, data, self._unsplit = bytes(unsplit[2:split]), bytes(unsplit[split:]), None
        self._hash.update(data)
        self.body.write(data)
        return self.body.size - len(data) < LARGE <= self.body.size

    def prepend(self, field: bytes) -> None:
        """Once all of the head has been fed, and before `finish`."""
        self.head = field + self.head
        self.head_too_long |= len(self.head) > MAX_HEAD

    def finish(self) -> None:
        if self._unsplit is not None:
            self.head, self._unsplit = bytes(self._unsplit[2:]), None
        self.body_sha256 = self._hash.digest()
        self._fields = [field for field in _FIELD_START.split(self.head) if field]

    def fields(self) -> list[bytes]:
        """Still folded, without their final line end."""
        return self._fields

    def chunks(self) -> Iterator[bytes]:
        yield self.head
        yield from self.body.chunks()
