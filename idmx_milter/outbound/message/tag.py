"""The words in its subject by which a message of `send` is known, whatever filters do to it."""

import re

_TAG = re.compile(rb"IDMX test ([0-9a-f]{16})")


def subject_for(tag: str) -> str:
    """`tag` is 16 hexadecimal digits."""
    return f"IDMX test {tag}"


def tag_in(head: bytes) -> str | None:
    return found[1].decode() if (found := _TAG.search(head)) else None
