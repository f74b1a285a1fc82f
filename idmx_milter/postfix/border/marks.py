"""The header field on a stranger's mail, and what it lets us sign. No I/O.

Such mail is ours to sign once a forwarder has given it a sender of ours. SRS and list managers
write senders of a known shape, and the mark tells which shapes the stranger's sender lacked.
"""

import re
from collections.abc import Iterable

NAME = "X-IDMX-Outside"
NEVER = f"{NAME}: yes"
FROM_LIST = f"{NAME}: list"  # only SRS can make it ours
FORWARDABLE = f"{NAME}: forwardable"
ALL = (NEVER, FROM_LIST, FORWARDABLE)

# The first that is found anywhere in the sender decides, since rewriting may keep any part of it.
# Python and POSIX read these alike.
_MARK_BY_SENDER = (
    ("SRS[01][-+=]", NEVER),
    ("owner-|-owner|bounce[+]|[-+]bounces", FROM_LIST),
    ("@", FORWARDABLE),
    ("^", NEVER),  # the null sender
)
_ROWS = ", ".join(f"{{/{pattern}/ PREPEND {mark}}}" for pattern, mark in _MARK_BY_SENDER)
TABLE = f"regexp:{{{_ROWS}}}"

# Local parts. Lists: an alias with an owner, Sympa's two forms, and Mailman and mlmmj.
_SRS = re.compile(r"(?ai)SRS[01][-+=]")
_LIST = re.compile(r"(?ai)owner-|bounce\+|.+-owner$|.+[-+]bounces(?:[-+]|$)")
_SHAPES = {FROM_LIST: (_SRS,), FORWARDABLE: (_SRS, _LIST)}
# Postfix judges such a sender by the address at the end of that route.
_ROUTE = re.compile("[%!@]")

_FIELD = re.compile(rb"(?i)%s[ \t]*:" % NAME.encode())


def mark_for(sender: str) -> str:
    """For outside mail that passes no smtpd."""
    return next(mark for pattern, mark in _MARK_BY_SENDER if re.search(f"(?ai){pattern}", sender))


def marks_in(fields: Iterable[bytes]) -> set[str]:
    return {" ".join(field.decode("latin-1").split()) for field in fields if _FIELD.match(field)}


def is_forwarded(local_part: str, marks: Iterable[str]) -> bool:
    """Whether a forwarder of ours wrote this sender. A stranger's own marks can only forbid."""
    return not _ROUTE.search(local_part) and all(
        any(shape.match(local_part) for shape in _SHAPES.get(mark, ())) for mark in marks
    )
