"""The client's side of an LMTP session (RFC 2033), as events. No I/O."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

MAX_LINE = 16 * 1024
_END = b"\r\n.\r\n"

# Path = "<" *( quoted-string / any other character ) ">", then the parameters
_PATH = re.compile(r'(?:FROM|TO): ?<((?:"(?:[^"\\]|\\.)*+"|[^">])*+)>(?: (.*))?', re.IGNORECASE)
_XTEXT = re.compile(r"\+([0-9A-F]{2})")


class ProtocolError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Command:
    verb: str  # in upper case
    argument: str  # bytes that are not UTF-8 are kept as surrogates


@dataclass(frozen=True, slots=True)
class Data:
    content: bytes  # with the dot-stuffing removed
    last: bool


class LmtpParser:
    def __init__(self) -> None:
        self._buffer = b""
        self._in_data = False
        self._lead = 0  # bytes at the start of the buffer that are not content

    def start_data(self) -> None:
        """Call it on accepting DATA, before taking the next event."""
        self._buffer = b"\r\n" + self._buffer  # the first line follows a line end, like the rest
        self._in_data, self._lead = True, 2

    def feed(self, data: bytes) -> Iterator[Command | Data]:
        """What is not taken from the iterator stays, and comes first from the next one."""
        self._buffer += data
        return iter(lambda: self._content() if self._in_data else self._command(), None)

    def _command(self) -> Command | None:
        end = self._buffer.find(b"\r\n", 0, MAX_LINE)
        if end < 0:
            if len(self._buffer) >= MAX_LINE:
                raise ProtocolError("line too long")
            return None
        line, self._buffer = self._buffer[:end], self._buffer[end + 2 :]
        if b"\r" in line or b"\n" in line:
            raise ProtocolError("bare CR or LF in a command")
        verb, _, argument = line.decode(errors="surrogateescape").partition(" ")
        return Command(verb.upper(), argument)

    def _content(self) -> Data | None:
        buffer = self._buffer
        if last := (end := buffer.find(_END)) >= 0:
            taken, self._buffer, self._in_data = buffer[: end + 2], buffer[end + len(_END) :], False
        else:
            undecided = next(n for n in (4, 3, 2, 1, 0) if buffer.endswith(_END[:n]))
            if undecided == len(buffer):
                return None
            taken, self._buffer = (
                buffer[: len(buffer) - undecided],
                buffer[len(buffer) - undecided :],
            )
        content, self._lead = taken.replace(b"\r\n.", b"\r\n")[self._lead :], 0
        return Data(content, last)


def parse_path(argument: str) -> tuple[str, list[str]]:
    """The address and the parameters of MAIL or RCPT."""
    if not (match := _PATH.fullmatch(argument)):
        raise ValueError("bad address syntax")
    return match[1], (match[2] or "").split()


def parse_xforward(argument: str) -> dict[str, str]:
    """Attributes that are `[UNAVAILABLE]` are left out."""
    pairs = (item.partition("=") for item in argument.split())
    values = {
        name.upper(): _XTEXT.sub(lambda m: chr(int(m[1], 16)), text) for name, _, text in pairs
    }
    return {name: value for name, value in values.items() if value.upper() != "[UNAVAILABLE]"}
