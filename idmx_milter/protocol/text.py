"""Keeps text from peers and users harmless in replies, headers and log lines."""

import re

_NOT_PRINTABLE_ASCII = re.compile(r"[^ -~]")
_WHITE_SPACE = re.compile(r"\s+")


def sanitize(text: str, limit: int = 200) -> str:
    """One line of printable ASCII, at most `limit` characters long."""
    line = _NOT_PRINTABLE_ASCII.sub("?", _WHITE_SPACE.sub(" ", text[: limit + 1])).strip()
    return line if len(text) <= limit else line[: limit - 3] + "..."
