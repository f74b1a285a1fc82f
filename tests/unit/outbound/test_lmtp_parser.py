import pytest
from hypothesis import given
from hypothesis import strategies as st

from idmx_milter.outbound.lmtp.parser import (
    MAX_LINE,
    Command,
    LmtpParser,
    ProtocolError,
    parse_path,
    parse_xforward,
)

DATA, QUIT = Command("DATA", ""), Command("QUIT", "")
sizes = pytest.mark.parametrize("size", [1 << 30, 1], ids=["whole", "byte by byte"])


def session(data, size):
    """The commands, and each finished message as bytes."""
    parser, events, message = LmtpParser(), [], []
    for start in range(0, len(data), size):
        for event in parser.feed(data[start : start + size]):
            if isinstance(event, Command):
                events.append(event)
                if event == DATA:
                    parser.start_data()
                continue
            message.append(event.content)
            if event.last:
                events.append(b"".join(message))
                message.clear()
    return events


@sizes
def test_pipelined_transactions(size):
    data = (
        b"mail FROM:<> SIZE=20785 BODY=8BITMIME\r\nRCPT TO:<\xc3\xbc\xff@b>\r\nDATA\r\na\r\n.\r\n"
    )
    events = [
        Command("MAIL", "FROM:<> SIZE=20785 BODY=8BITMIME"),
        Command("RCPT", "TO:<ü\udcff@b>"),
        DATA,
        b"a\r\n",
    ]
    assert session(data * 2 + b"QUIT\r\n", size) == [*events, *events, QUIT]


@sizes
@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (b"", b""),
        (b"\r\n", b"\r\n"),
        (b"..\r\n", b".\r\n"),
        (b"..a\r\n...\r\n..\r\n", b".a\r\n..\r\n.\r\n"),
        (b".a\r\n", b"a\r\n"),
        (b"a\n.\nQUIT\r\n", b"a\n.\nQUIT\r\n"),
        (b"a\r.\r\n", b"a\r.\r\n"),
        (b"a\n.\r\n", b"a\n.\r\n"),
        (b"a\r\n.\nb\r\n", b"a\r\n\nb\r\n"),
        (b"\0\xff\r\r\n", b"\0\xff\r\r\n"),
        pytest.param(b"x" * 2 * MAX_LINE + b"\r\n", b"x" * 2 * MAX_LINE + b"\r\n", id="long"),
    ],
)
def test_only_a_dot_between_two_crlf_ends_a_message(size, sent, meant):
    assert session(b"DATA\r\n" + sent + b".\r\nQUIT\r\n", size) == [DATA, meant, QUIT]


@given(st.lists(st.sampled_from([b".", b"\r", b"\n", b"\r\n", b"a"])), st.integers(1, 9))
def test_a_stuffed_message_comes_back_as_it_was(parts, size):
    message = b"".join(parts) + b"\r\n"
    stuffed = (b"\r\n" + message).replace(b"\r\n.", b"\r\n..")
    assert session(b"DATA" + stuffed + b".\r\nQUIT\r\n", size) == [DATA, message, QUIT]


@sizes
def test_a_message_that_breaks_off_is_not_finished(size):
    assert session(b"DATA\r\na\r\n.\r", size) == [DATA]


def test_content_is_handed_on_without_waiting_for_a_line_end():
    parser = LmtpParser()
    parser.start_data()
    assert [event.content for event in parser.feed(b"x" * 100_000)] == [b"x" * 100_000]


@sizes
@pytest.mark.parametrize(
    "data", [b"NOOP\nQUIT\r\n", b"NOOP\rQUIT\r\n", b"x" * MAX_LINE], ids=["LF", "CR", "long"]
)
def test_a_malformed_command_ends_the_session(size, data):
    with pytest.raises(ProtocolError):
        session(data, size)


@pytest.mark.parametrize(
    ("argument", "address", "parameters"),
    [
        ("FROM:<> SIZE=20785 BODY=8BITMIME", "", ["SIZE=20785", "BODY=8BITMIME"]),
        ("from: <a@b.example>", "a@b.example", []),
        ("FROM:<jü@ätsch.example> SMTPUTF8", "jü@ätsch.example", ["SMTPUTF8"]),
        (r'TO:<"a> \"b"@b.example>', r'"a> \"b"@b.example', []),
        ("TO:<postmaster>", "postmaster", []),
    ],
)
def test_paths(argument, address, parameters):
    assert parse_path(argument) == (address, parameters)


@pytest.mark.parametrize(
    "argument", ["", "TO:a@b", "TO:<a@b", 'TO:<"a@b>', "TO:<a@b>x", "CC:<a@b>"]
)
def test_bad_paths(argument):
    with pytest.raises(ValueError, match="syntax"):
        parse_path(argument)


def test_xforward_is_decoded_and_unknown_values_are_left_out():
    found = parse_xforward("name=[unavailable] ADDR=IPv6:::1 HELO=a+20b+2B20 IDENT=[UNAVAILABLE]")
    assert found == {"ADDR": "IPv6:::1", "HELO": "a b+20"}
