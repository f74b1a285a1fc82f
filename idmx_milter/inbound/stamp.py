"""Notices that files have changed."""

import contextlib
from pathlib import Path


def stamp(*paths: Path) -> object:
    """Differs after any of the files was written, replaced or given other permissions."""
    with contextlib.suppress(OSError):
        return [(status.st_ino, status.st_ctime_ns) for status in map(Path.stat, paths)]
    return None
