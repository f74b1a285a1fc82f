"""A mail log that can be searched, wherever it is kept."""

from collections.abc import Collection, Generator
from typing import NamedTuple, Protocol

from idmx_milter.runtime.errors import OperatorError


class UnreadableLog(OperatorError):
    pass


class Line(NamedTuple):
    """Lines sort in the order in which they were logged."""

    page: int  # a stretch of the log; what happens at one moment is on neighbouring pages
    offset: int
    time: float
    program: str  # such as postfix/submission/smtpd
    text: str


class Log(Protocol):
    name: str
    unread: list[str]  # each part that a search had to leave out, and why

    def find(
        self,
        words: Collection[str],
        first_page: int | None = None,
        last_page: int | None = None,
        newest_first: bool = False,
    ) -> Generator[Line, None, None]:
        """The lines that hold one of the words, whatever the case of its ASCII letters."""


def printable(raw: bytes) -> str:
    """Keeps an international address legible, and all that steers a terminal out."""
    text = raw.decode(errors="replace")
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)
