"""Keeps the live logs short, since the lab reads a whole log while it waits for a start."""

import functools
from datetime import datetime


def rotate(path):
    if path.exists():
        path.rename(f"{path}.{len(_earlier(path)):05}")


def whole(path):
    """With all that was rotated away."""
    parts = [*_earlier(path), path]
    return "".join(part.read_text(errors="replace") for part in parts if part.exists())


@functools.cache
def moment(stamp):
    """The time of a log line that starts with `stamp`, such as "Jan 02 12:54:27"."""
    now = datetime.now()
    found = datetime.strptime(f"{now.year} {stamp}", "%Y %b %d %H:%M:%S")
    return (found if found <= now else found.replace(year=now.year - 1)).timestamp()


def _earlier(path):
    return sorted(path.parent.glob(f"{path.name}.*"))
