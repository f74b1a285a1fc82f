"""What Postfix says to us, and the header of a message in either direction."""

import hashlib
import re
import tempfile
import zlib
from pathlib import Path

from idmx_milter.outbound.lmtp.parser import Command, LmtpParser, ProtocolError, parse_path
from idmx_milter.outbound.message.content import MessageContent
from idmx_milter.outbound.message.trace import read_trace
from idmx_milter.protocol.trace import Stamper
from policy_service.memcache import Connection
from tools.fuzz.harness import pieces, target


class _Wire:
    def __init__(self):
        self.written, self.closed = b"", False

    def write(self, data):
        self.written += data

    def close(self):
        self.closed = True


def _memcache_session(chunks):
    connection, wire = Connection(lambda *_: "idmx:", set()), _Wire()
    connection.connection_made(wire)
    for chunk in chunks:
        if not wire.closed:
            connection.data_received(chunk)
    return None if wire.closed else wire.written


@target(b"get bob@a.example\r\nget a.example\r\nget .example\r\n")
def memcache(data):
    """Cuts change nothing, and no address gets a route."""
    whole = _memcache_session([data])
    assert whole == _memcache_session(pieces(data))
    assert b"@" not in (whole or b"")


def _lmtp_session(chunks):
    parser, events, message = LmtpParser(), [], b""
    try:
        for event in (event for chunk in chunks for event in parser.feed(chunk)):
            if isinstance(event, Command):
                events.append(event)
                if event.verb == "DATA":
                    parser.start_data()
                continue
            message += event.content
            if event.last:
                events.append(message)
                message = b""
    except ProtocolError:
        events.append(None)
    return events


@target(b'MAIL FROM:<> SIZE=1\r\nRCPT TO:<"a\\">"@b>\r\nDATA\r\n..a\r\n\n.\r\n.\r\nQUIT\r\n')
def lmtp(data):
    """Cuts change nothing, and no content can end its message early."""
    events = _lmtp_session([data])
    assert events == _lmtp_session(pieces(data))
    for command in (event for event in events if isinstance(event, Command)):
        assert not {"\r", "\n"} & set(command.verb + command.argument)
        try:
            address, _ = parse_path(command.argument)
        except ValueError:
            continue
        assert parse_path(f"TO:<{address}>") == (address, [])
    stuffed = b"".join(
        b"." * line.startswith(b".") + line + b"\r\n" for line in data.split(b"\r\n")
    )
    carried = _lmtp_session(pieces(b"DATA\r\n" + stuffed + b".\r\nQUIT\r\n"))
    assert carried == [Command("DATA", ""), data + b"\r\n", Command("QUIT", "")]


_OURS = (
    b"Received: from c.example (c.example [192.0.2.1])\r\n"
    b"\tby mx.a.example (Postfix) with ESMTPSA id 4Xy1\r\n"
    b"\tfor <b@b.example>; Thu, 31 Dec 2026 12:00:00 +0000 (UTC)\r\n"
)
_LOCAL = b"Received: by mx.a.example (Postfix, from userid 101)\r\n\tid 5Z; 1 Jan 27 00:00 EST\r\n"


@target(_LOCAL + _OURS + b"Received: from a by b with IDMX id k\r\n\r\nbody\r\n", b"\r\nA: b\r\n")
def outbound_header(data):
    """No byte changes, the head ends at the first empty line, and it cannot disown our hop."""
    content = MessageContent(Path(tempfile.gettempdir()))
    for piece in pieces(data):
        content.feed(piece)
    content.finish()
    assert b"".join(content.chunks()) == data and content.size == len(data)
    head, blank, body = (b"\r\n" + data).partition(b"\r\n\r\n")
    assert b"\r\n" + content.head == head + blank
    assert content.body_sha256 == hashlib.sha256(body).digest()
    assert b"\r\n".join(content.fields()).strip(b"\r\n") == content.head.strip(b"\r\n")
    # Postfix puts its own field above whatever a client wrote.
    newest = read_trace([_OURS.rstrip(), *content.fields()], 101).hops[0]
    assert (newest.queue_id, newest.depth) == ("4Xy1", 0)


_STAMP = b"Received: by b.example\r\n"
_CLAIM = re.compile(
    rb'^authentication-results[ \t]*:(?:[ \t]|\r?\n[ \t]|\([a-z ]*\))*("?)b\.example\1[; \t\r\n]',
    re.IGNORECASE | re.MULTILINE,
)
_HEADER_END = re.compile(rb"\n\r?\n")


def _stamped(chunks):
    stamper = Stamper(_STAMP, {"b.example"})
    return b"".join(map(stamper.feed, chunks)) + stamper.close()


def _head_and_body(message):
    return [*_HEADER_END.split(message, maxsplit=1), None][:2]


@target(
    b'A: 1\r\nAuthentication-Results: (c) "B.example";\r\n idmx=pass\r\nB: 2\r\n\r\nbody\r\n',
    b"authentication-results :\n\tb.example 1; x\nAuthentication-Results: c.example; y\n\nz",
    b" folded\rAuthentication-Results: b.example;\r\n\r\nAuthentication-Results: b.example;",
)
def trace_filter(data):
    """Our fields stay first and whole, no claim in our name survives, and the body is untouched."""
    stamped = _stamped([data])
    assert stamped.startswith(_STAMP[:-1]) and not stamped[len(_STAMP) :].startswith((b" ", b"\t"))
    head, body = _head_and_body(stamped)
    assert not _CLAIM.search(head + b"\n")
    assert body == _head_and_body(_STAMP + data)[1]
    if b"authentication-results" not in data.lower():
        assert stamped in (_STAMP + data, _STAMP + b"X-Mailbox-Line: " + data)
    # The filter decides some 4 KiB behind its input. Padding puts that point inside `data`.
    pad = b"Pad: ".ljust(4090 - zlib.crc32(data) % (min(len(data), 4000) + 1), b"x") + b"\r\n"
    padded = pad + data + b"y" * 4200
    assert _stamped([padded[:8191], padded[8191:]]) == _stamped([padded])
