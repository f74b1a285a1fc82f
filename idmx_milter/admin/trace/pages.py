"""Cuts a file, plain or gzipped, into pages that can be read in any order and need not be kept."""

import os
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

PAGE_SIZE = 1 << 19
_PACKED_SIZE = PAGE_SIZE // 4  # gives a page of 0.5 to 2 MB
_HEAD_SIZE = 4096
_GZIP = 16 + zlib.MAX_WBITS
_OTHER_COMPRESSORS = (b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


class Page(NamedTuple):
    read: Callable[[], bytes]  # gives whole lines
    head: Callable[[], bytes]
    modified: float  # the time of its file


def pages_of(file: BinaryIO) -> list[Page]:
    """Oldest first. Raises OSError and zlib.error."""
    status, magic = os.fstat(file.fileno()), file.read(5)
    if magic.startswith(_OTHER_COMPRESSORS):
        raise OSError("of compressed files, only gzip's are read")
    if magic.startswith(b"\x1f\x8b"):
        return list(_packed_pages(file, status.st_size, status.st_mtime))
    return [
        Page(
            partial(_read_plain, file, start, min(PAGE_SIZE, status.st_size - start)),
            partial(_read_plain, file, start, _HEAD_SIZE),
            status.st_mtime,
        )
        for start in range(0, status.st_size, PAGE_SIZE)
    ]


def _read_plain(file: BinaryIO, start: int, size: int) -> bytes:
    """The lines that begin in that stretch, but for one that is still being written."""
    file.seek(max(0, start - 1))
    if start:
        file.readline()
    if (left := start + size - file.tell()) <= 0:
        return b""
    text = file.read(left - 1) + file.readline()
    return text[: text.rfind(b"\n") + 1]


class _Checkpoint(NamedTuple):
    """gzip can only be read from its start, or from a state of the reader that was kept."""

    offset: int
    reader: "zlib._Decompress"
    begun_line: bytes

    def advance(self, file: BinaryIO) -> tuple[bytes, "_Checkpoint"]:
        file.seek(self.offset)
        reader, packed, text = self.reader.copy(), file.read(_PACKED_SIZE), self.begun_line
        while packed:
            if reader.eof:  # a file may have several members
                reader = zlib.decompressobj(_GZIP)
            text += reader.decompress(packed)
            packed = reader.unused_data
        end = text.rfind(b"\n") + 1
        return text[:end], _Checkpoint(file.tell(), reader, text[end:])

    def read(self, file: BinaryIO) -> bytes:
        return self.advance(file)[0]


def _packed_pages(file: BinaryIO, size: int, modified: float) -> Iterator[Page]:
    checkpoint = _Checkpoint(0, zlib.decompressobj(_GZIP), b"")
    for _ in range(0, size, _PACKED_SIZE):
        text, following = checkpoint.advance(file)
        yield Page(partial(checkpoint.read, file), partial(bytes, text[:_HEAD_SIZE]), modified)
        checkpoint = following
    if not checkpoint.reader.eof:
        raise OSError("it is cut short")
