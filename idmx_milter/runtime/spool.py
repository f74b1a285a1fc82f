"""Holds one message while it is being handled."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

CHUNK = 256 * 1024
_LARGEST_IN_MEMORY = 64 * 1024


class Spool:
    """Small content stays in memory. The rest goes to a nameless file, which no crash leaves."""

    def __init__(self, directory: Path) -> None:
        self.size = 0
        self._directory = directory
        self._memory = bytearray()
        self._descriptor: int | None = None
        self._close_file: weakref.finalize[[int], Spool] | None = None

    @property
    def in_memory(self) -> bool:
        return self._descriptor is None

    def write(self, data: bytes) -> None:
        """Raises OSError when the disk is full."""
        self.size += len(data)
        if self._descriptor is None:
            self._memory += data
            if self.size <= _LARGEST_IN_MEMORY:
                return
            with tempfile.TemporaryFile(dir=self._directory, buffering=0) as file:
                self._descriptor = os.dup(file.fileno())
            self._close_file = weakref.finalize(self, os.close, self._descriptor)
            data, self._memory = bytes(self._memory), bytearray()
        while data:
            data = data[os.write(self._descriptor, data) :]

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Any number of readers may be under way at once."""
        end = self.size if end is None else end
        if self._descriptor is None:
            if start < end:
                yield bytes(self._memory[start:end])
            return
        while start < end:
            chunk = os.pread(self._descriptor, min(CHUNK, end - start), start)
            if not chunk:
                raise OSError("the spool file is shorter than what was written")
            start += len(chunk)
            yield chunk

    def close(self) -> None:
        """Frees the space now. Otherwise that happens when the last user lets go."""
        if self._close_file:
            self._close_file()
        self._descriptor = -1
        self._memory = bytearray()
