"""Tells whether a file has changed, or been replaced."""

from collections.abc import Iterable
from pathlib import Path

Stamps = tuple[int, ...]


def stamps_of(files: Iterable[Path]) -> Stamps:
    """When each last changed, in nanoseconds; 0 if it is missing."""
    return tuple(map(_changed_at, files))


def inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _changed_at(file: Path) -> int:
    try:
        return file.stat().st_ctime_ns
    except OSError:
        return 0
