"""The two-part request body (delivery §2), written and read as a stream."""

import enum
import re
import secrets
from dataclasses import dataclass

MAX_ENVELOPE = 256 * 1024
MAX_PART_HEADERS = 16 * 1024
_MAX_PADDING = 998

# RFC 2046 §5.1.1: boundary := 0*69<bchars> bcharsnospace
_BOUNDARY = re.compile(r"[0-9A-Za-z'()+_,./:=? -]{0,69}[0-9A-Za-z'()+_,./:=?-]")
# RFC 9110 §5.6.6: parameters = *( OWS ";" OWS [ name "=" ( token / quoted-string ) ] )
_PARAMETER = re.compile(r'[ \t]*;[ \t]*(?:([^\s;="]+)=([^\s;"]+|"(?:[^"\\]|\\.)*"))?')
# CRLF "--" boundary ["--"] transport-padding CRLF. A line that goes on is content.
_AFTER_BOUNDARY = re.compile(rb"(--)?[ \t]{0,%d}\r\n" % _MAX_PADDING)
_PART_TYPE = re.compile(rb"^content-type[ \t]*:\s*([^\s;(]*)", re.IGNORECASE | re.MULTILINE)


class BodyError(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Framing:
    """All of a request body except the message, which goes between `head` and `tail`."""

    boundary: str
    envelope: bytes

    @property
    def content_type(self) -> str:
        return f"multipart/mixed; boundary={self.boundary}"

    @property
    def head(self) -> bytes:
        delimiter = b"--" + self.boundary.encode()
        return (
            delimiter
            + b"\r\nContent-Type: application/json\r\n\r\n"
            + self.envelope
            + b"\r\n"
            + delimiter
            + b"\r\nContent-Type: message/rfc822\r\n\r\n"
        )

    @property
    def tail(self) -> bytes:
        return b"\r\n--" + self.boundary.encode() + b"--\r\n"


def new_boundary() -> str:
    """Drawn after the message was written, so no message can contain it."""
    return "idmx-" + secrets.token_hex(16)


def boundary_of(content_type: str) -> str:
    media_type = content_type.partition(";")[0]
    if media_type.strip().lower() != "multipart/mixed":
        raise BodyError("Content-Type must be multipart/mixed")
    boundaries: list[str] = []
    position, end = len(media_type), len(content_type.rstrip())
    while position < end:
        match = _PARAMETER.match(content_type, position)
        if not match:
            raise BodyError("Content-Type has a malformed parameter")
        if match[1] and match[1].lower() == "boundary":
            boundaries.append(re.sub(r"\\(.)", r"\1", match[2].strip('"')))
        position = match.end()
    if len(boundaries) != 1 or not _BOUNDARY.fullmatch(boundaries[0]):
        raise BodyError("Content-Type needs one boundary of 1 to 70 RFC 2046 characters")
    return boundaries[0]


class _Section(enum.IntEnum):
    PREAMBLE = 0
    ENVELOPE = 1
    MESSAGE = 2
    EPILOGUE = 3


_MEDIA_TYPES = {_Section.ENVELOPE: b"application/json", _Section.MESSAGE: b"message/rfc822"}


class BodyParser:
    """Takes a body in pieces of any size and hands the message back, in bounded memory."""

    def __init__(self, boundary: str) -> None:
        self._delimiter = b"\r\n--" + boundary.encode()
        self._longest_delimiter = len(boundary) + _MAX_PADDING + 8
        self._pending = b"\r\n"  # the first delimiter may open the body
        self._section = _Section.PREAMBLE
        self._part_headers: bytes | None = None  # None once they are complete
        self._envelope = bytearray()

    @property
    def envelope(self) -> bytes | None:
        """The first part, once all of it has been read."""
        return bytes(self._envelope) if self._section > _Section.ENVELOPE else None

    def feed(self, data: bytes) -> bytes:
        """Returns the next bytes of the message, if `data` completes any."""
        return self._scan(self._pending + data, self._longest_delimiter)

    def close(self) -> bytes:
        """Returns the last bytes of the message."""
        rest = self._scan(self._pending + b"\r\n", 0)  # the final CRLF is optional
        if self._section is not _Section.EPILOGUE:
            raise BodyError("the body ends before its closing boundary")
        return rest

    def _scan(self, data: bytes, keep: int) -> bytes:
        message = b""
        start = 0
        while self._section is not _Section.EPILOGUE:
            match = self._next_delimiter(data, start)
            if not match:
                end = max(start, len(data) - keep)
                self._pending = data[end:]
                return message + self._take(data[start:end])
            message += self._take(data[start : match.start() - len(self._delimiter)])
            self._end_section(closing=bool(match[1]))
            start = match.end()
        self._pending = b""
        return message

    def _next_delimiter(self, data: bytes, start: int) -> re.Match[bytes] | None:
        """Matches what follows the boundary on its line."""
        while (found := data.find(self._delimiter, start)) >= 0:
            start = found + len(self._delimiter)
            if match := _AFTER_BOUNDARY.match(data, start):
                return match
        return None

    def _take(self, content: bytes) -> bytes:
        if self._part_headers is not None:
            headers, blank_line, content = (self._part_headers + content).partition(b"\r\n\r\n")
            # Unfinished headers may end in the first three bytes of the empty line.
            if len(headers) > MAX_PART_HEADERS + (0 if blank_line else 3):
                raise BodyError(f"the headers of a part exceed {MAX_PART_HEADERS} bytes")
            self._part_headers = headers
            if blank_line:
                self._end_part_headers(headers)
        if self._section is _Section.ENVELOPE:
            self._envelope += content
            if len(self._envelope) > MAX_ENVELOPE:
                raise BodyError(f"the envelope exceeds {MAX_ENVELOPE} bytes")
        return content if self._section is _Section.MESSAGE else b""

    def _end_part_headers(self, headers: bytes) -> None:
        expected = _MEDIA_TYPES[self._section]
        if [found.lower() for found in _PART_TYPE.findall(headers)] != [expected]:
            raise BodyError(f"part {self._section.value} needs Content-Type {expected.decode()}")
        self._part_headers = None

    def _end_section(self, closing: bool) -> None:
        if self._part_headers is not None:
            # RFC 2046 allows a part of headers alone, each with its line end.
            if not self._part_headers.endswith(b"\r\n"):
                raise BodyError(f"part {self._section.value} has no empty line after its headers")
            self._end_part_headers(self._part_headers)
        if closing != (self._section is _Section.MESSAGE):
            raise BodyError("the body must have exactly two parts")
        self._section = _Section(self._section + 1)
        self._part_headers = None if closing else b"\r\n"
