from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from idmx_milter.protocol.body import (
    MAX_ENVELOPE,
    MAX_PART_HEADERS,
    BodyError,
    BodyParser,
    Framing,
    boundary_of,
    new_boundary,
)
from idmx_milter.protocol.envelope import Envelope

ENVELOPE = b'{"from":null,"to":["bob@b.example"]}'
MESSAGE = b"Subject: hello\r\n\r\nHello\r\n"
FIRST = b"Content-Type: application/json\r\n\r\n" + ENVELOPE
SECOND = b"Content-Type: message/rfc822\r\n\r\n" + MESSAGE


def body(*parts, before=b"", padding=b"", after=b"\r\n"):
    opened = b"".join(b"--B" + padding + b"\r\n" + part + b"\r\n" for part in parts)
    return before + opened + b"--B--" + padding + after


def parse(data, cuts=(), boundary="B"):
    parser = BodyParser(boundary)
    edges = [0, *sorted(cuts), len(data)]
    pieces = [parser.feed(data[start:end]) for start, end in pairwise(edges)]
    message = b"".join(pieces) + parser.close()
    return parser.envelope, message


def test_the_vector_is_read_and_reproduced(vector):
    case = vector("delivery-basic.json")
    data, message = vector(case["body_file"]), vector(case["message_file"])
    boundary = boundary_of(case["content_type"])
    for cut in range(len(data)):
        written, found = parse(data, [cut], boundary)
        assert found == message
    envelope = Envelope.parse(written, 100)
    assert str(envelope.sender) == case["envelope"]["from"]
    assert [str(to) for to in envelope.recipients] == case["envelope"]["to"]
    framing = Framing(boundary, envelope.encode())
    assert framing.head + message + framing.tail == data
    assert framing.content_type == case["content_type"]


ALLOWED = {
    "preamble": body(FIRST, SECOND, before=b"This is MIME.\r\n--Bogus\r\n"),
    "empty line first": body(FIRST, SECOND, before=b"\r\n"),
    "epilogue": body(FIRST, SECOND, after=b"\r\nbye\r\n--B\r\n" + SECOND + b"\r\n--B--\r\n"),
    "no final line end": body(FIRST, SECOND, after=b""),
    "transport padding": body(FIRST, SECOND, padding=b" \t "),
    "header case": body(
        b"CONTENT-TYPE:Application/JSON\r\n\r\n" + ENVELOPE,
        b"content-type:   MESSAGE/rfc822\r\n\r\n" + MESSAGE,
    ),
    "parameters": body(FIRST.replace(b"/json", b'/json; charset="utf-8"'), SECOND),
    "comment": body(FIRST.replace(b"/json", b"/json (the envelope)"), SECOND),
    "folded type": body(FIRST.replace(b": ", b":\r\n\t", 1), SECOND),
    "other headers": body(
        b"Content-ID: <1>\r\nX-Content-Type: text/plain\r\n" + FIRST,
        b"X-Note: a\r\n content-type: text/plain\r\nContent-Transfer-Encoding: binary\r\n" + SECOND,
    ),
}


@pytest.mark.parametrize("data", ALLOWED.values(), ids=ALLOWED)
def test_what_other_senders_may_write(data):
    assert parse(data) == parse(data, range(len(data))) == (ENVELOPE, MESSAGE)


def test_a_part_of_headers_alone_is_an_empty_message():
    assert parse(body(FIRST, b"Content-Type: message/rfc822\r\n")) == (ENVELOPE, b"")


MALFORMED = {
    "empty": (b"", "ends before"),
    "no parts": (body(), "exactly two"),
    "one part": (body(FIRST), "exactly two"),
    "three parts": (body(FIRST, SECOND, SECOND), "exactly two"),
    "swapped": (body(SECOND, FIRST), "part 1 needs Content-Type application/json"),
    "no type": (body(FIRST, b"\r\n" + MESSAGE), "part 2 needs Content-Type message/rfc822"),
    "two types": (body(FIRST, b"Content-Type: text/plain\r\n" + SECOND), "part 2 needs"),
    "longer type": (body(FIRST.replace(b"/json", b"/json-seq"), SECOND), "part 1 needs"),
    "no empty line": (body(FIRST.replace(b"\r\n\r\n", b"\r\n"), SECOND), "no empty line"),
    "bare line feeds": (body(FIRST, SECOND).replace(b"\r\n", b"\n"), "ends before"),
}


@pytest.mark.parametrize(("data", "cause"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_body_is_refused_with_the_cause(data, cause):
    for cuts in ((), range(len(data))):
        with pytest.raises(BodyError, match=cause):
            parse(data, cuts)


def test_a_body_cut_short_is_never_complete():
    data = body(FIRST, SECOND, after=b"")
    for length in range(len(data)):
        with pytest.raises(BodyError):
            parse(data[:length])


def test_the_envelope_limit_is_exact_and_applies_before_the_part_ends():
    head = b"Content-Type: application/json\r\n\r\n"
    assert len(parse(body(head + b" " * MAX_ENVELOPE, SECOND))[0]) == MAX_ENVELOPE
    with pytest.raises(BodyError, match="envelope exceeds"):
        parse(body(head + b" " * (MAX_ENVELOPE + 1), SECOND))
    with pytest.raises(BodyError, match="envelope exceeds"):
        BodyParser("B").feed(b"--B\r\n" + head + b" " * 2 * MAX_ENVELOPE)


def test_the_header_limit_does_not_depend_on_where_the_input_is_split():
    def with_headers_of(size):
        filler = b"X: ".ljust(size - len(b"\r\n\r\nContent-Type: message/rfc822"), b"x")
        return body(FIRST, filler + b"\r\n" + SECOND + b"x" * 2000)

    cuts = range(MAX_PART_HEADERS, MAX_PART_HEADERS + 2000)
    largest = with_headers_of(MAX_PART_HEADERS)
    assert parse(largest) == parse(largest, cuts)
    for split in ((), cuts):
        with pytest.raises(BodyError, match="headers of a part exceed"):
            parse(with_headers_of(MAX_PART_HEADERS + 1), split)


@pytest.mark.parametrize("filler", [b"x", b"\r\n", b"\r\n--B" + b" " * 2000, b"\r\n--B-"])
def test_the_message_is_handed_on_as_it_arrives(filler):
    parser = BodyParser("B")
    handed = len(parser.feed(Framing("B", ENVELOPE).head))
    assert parser.envelope == ENVELOPE
    piece = filler * (16_384 // len(filler)) + b"x"
    for count in range(1, 20):
        handed += len(parser.feed(piece))
        assert count * len(piece) - handed < 2048


LOOK_ALIKES = [b"\r\n--Bx", b"\r\n--B--x", b"\r\n--B \tx", b"x\n--B\r\n", b"x\r--B--\r\n", b"x--B"]
LOOK_ALIKES += [b"\r\n--B\nx", b"\r\n--b\r\n", b"\r\n--B-\r\n", b"\r\n", b"\r", b"\0", b"x" * 1100]


@given(st.lists(st.sampled_from(LOOK_ALIKES)).map(b"".join), st.data())
def test_a_boundary_look_alike_is_content(message, data):
    framing = Framing("B", ENVELOPE)
    whole = framing.head + message + framing.tail
    cuts = data.draw(st.lists(st.integers(0, len(whole))))
    assert parse(whole, cuts) == (ENVELOPE, message)


@given(st.binary(), st.binary(), st.data())
def test_any_content_survives_any_split(envelope, message, data):
    framing = Framing(new_boundary(), envelope)
    whole = framing.head + message + framing.tail
    cuts = data.draw(st.lists(st.integers(0, len(whole)), max_size=8))
    assert parse(whole, cuts, boundary_of(framing.content_type)) == (envelope, message)


@pytest.mark.parametrize(
    ("content_type", "boundary"),
    [
        ("multipart/mixed;boundary=B", "B"),
        ("Multipart/MIXED ; BOUNDARY=aB ", "aB"),
        ('multipart/mixed; boundary="a b:(c)=?"', "a b:(c)=?"),
        (r'multipart/mixed; boundary="\a\b"', "ab"),
        ('multipart/mixed; note="; boundary=no"; boundary=B; charset=utf-8;', "B"),
        ("multipart/mixed; boundary=" + "x" * 70, "x" * 70),
    ],
)
def test_boundaries_as_others_write_them(content_type, boundary):
    assert boundary_of(content_type) == boundary
    data = body(FIRST, SECOND).replace(b"--B", b"--" + boundary.encode())
    assert parse(data, boundary=boundary) == (ENVELOPE, MESSAGE)


@pytest.mark.parametrize(
    "content_type",
    [
        "",
        "multipart/related; boundary=B",
        "multipart/mixed",
        "multipart/mixed; boundary=",
        'multipart/mixed; boundary=""',
        'multipart/mixed; boundary="B',
        'multipart/mixed; boundary="B "',
        "multipart/mixed; boundary=a*b",
        "multipart/mixed; boundary=A; boundary=B",
        "multipart/mixed; boundary=A, multipart/mixed; boundary=B",
        "multipart/mixed; boundary=" + "x" * 71,
    ],
)
def test_a_content_type_without_one_good_boundary_is_refused(content_type):
    with pytest.raises(BodyError):
        boundary_of(content_type)
