"""HTTP/2's known floods, from a client that reads nothing. Each ends only its own connection."""

import contextlib
import struct

import hpack
import pytest
from hyperframe import frame as frames

from tests.lab.client import Connection

MIB = 2**20
CANCEL = 8
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frames.SettingsFrame().serialize()
HEAD = [(":method", "POST"), (":scheme", "https"), (":authority", "b.test"), (":path", "/")]
BLOCK = hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*field) for field in HEAD])


def rapid_reset():
    for stream in range(1, 10_000, 2):
        yield frames.HeadersFrame(stream, BLOCK, flags=["END_HEADERS"])
        yield frames.RstStreamFrame(stream, CANCEL)


def continuations():
    yield frames.HeadersFrame(1, BLOCK)
    yield from [frames.ContinuationFrame(1, bytes(16_000))] * 60


def empty_continuations():
    yield frames.HeadersFrame(1, BLOCK)
    yield from [frames.ContinuationFrame(1)] * 5000


def pings():
    return [frames.PingFrame(0, bytes(8))] * 5000


def settings():
    for first in range(100, 60_000, 2500):
        yield frames.SettingsFrame(settings=dict.fromkeys(range(first, first + 2500), 1))
    yield from [frames.SettingsFrame()] * 5000


def empty_data():
    yield frames.HeadersFrame(1, BLOCK, flags=["END_HEADERS"])
    yield from [frames.DataFrame(1)] * 5000


def header_bomb():
    """One long field goes into the table, and each further byte repeats it."""
    field = hpack.Encoder().encode([("x", "a" * 4000)])
    yield frames.HeadersFrame(1, BLOCK + field + b"\xbe" * 60_000, flags=["END_HEADERS"])


def broken_header_block():
    yield frames.HeadersFrame(1, BLOCK + b"\x40\x05a", flags=["END_HEADERS"])


def on_the_wire(frame):
    if isinstance(frame, frames.SettingsFrame):  # hyperframe keeps only a byte of each code
        body = b"".join(struct.pack("!HL", *setting) for setting in frame.settings.items())
        return len(body).to_bytes(3) + b"\4" + bytes(5) + body
    return frame.serialize()


@pytest.fixture(scope="module")
def host(lab):
    return lab.host("b.test", receives=True)


@pytest.mark.parametrize(
    "flood",
    [
        rapid_reset,
        continuations,
        empty_continuations,
        pings,
        settings,
        empty_data,
        header_bomb,
        broken_header_block,
    ],
)
def test_a_flood_ends_its_connection_and_takes_little_memory(lab, host, sender, flood):
    post = sender.post(host)
    source = lab.new_address()
    with Connection(lab, host) as other, Connection(lab, host, source) as link:
        other.write(stream := other.begin(post), post.body[:100])
        before = host.bridge.memory("VmHWM")
        with contextlib.suppress(OSError):
            link.socket.sendall(PREFACE + b"".join(map(on_the_wire, flood())))
        link.wait_for_close()
        other.write(stream, post.body[100:], end=True)
        assert other.response(stream).results == ["accepted"]
    assert not host.log_lines("without a request", source)  # or it was only sat out
    assert host.bridge.memory("VmHWM") - before < 20 * MIB
    assert "Traceback" not in host.bridge.output() + host.log()
