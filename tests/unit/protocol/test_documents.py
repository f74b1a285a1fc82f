"""JSON, capabilities, results, problems and the response fields that speak of time."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from idmx_milter.protocol import documents, problems
from idmx_milter.protocol.capabilities import Capabilities, cache_lifetime
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.problems import Problem
from idmx_milter.protocol.response import LONGEST_WAIT, Response
from idmx_milter.protocol.results import Status, encode_results, parse_results, result_entry
from idmx_milter.protocol.text import sanitize

NOON = 1_798_718_400  # Thu, 31 Dec 2026 12:00:00 GMT


def nested(depth):
    return b'{"x":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


def test_depth_is_limited_but_not_width():
    assert documents.decode_object(nested(documents.MAX_DEPTH))
    wide = {"x": [{}] * 100, "y": '"[{' * 100 + "\\"}
    assert documents.decode_object(documents.encode(wide)) == wide
    for depth in (documents.MAX_DEPTH + 1, 100_000):
        with pytest.raises(ValueError, match="nested deeper"):
            documents.decode_object(nested(depth))


@pytest.mark.parametrize("value", [b"NaN", b"Infinity", b"9" * 100_000, b'"\\' * 100_001])
def test_what_json_does_not_have_is_refused(value):
    with pytest.raises(ValueError, match="not JSON"):
        documents.decode_object(b'{"x":' + value + b"}")


def test_what_was_read_can_be_written():
    document = documents.decode_object(rb'{"x":"\ud800 \u00fc"}')
    assert documents.decode_object(documents.encode(document)) == document


def capabilities(**members):
    return Capabilities.parse(json.dumps({"max_message_size": 1000} | members).encode())


def test_capabilities_have_defaults_and_ignore_unknown_members():
    assert capabilities(future=[1]) == Capabilities(1000, 100, 0, ("v1",), None)


def test_values_below_the_floors_are_obeyed_and_a_pin_lasts_a_year_at_most():
    found = capabilities(max_recipients=2, discovery_pin_max_age=10**12)
    assert found == Capabilities(1000, 2, 31_557_600)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("max_message_size", bad) for bad in (None, "1", 1.5, True, -1)),
        ("max_recipients", 0),
        ("discovery_pin_max_age", "week"),
        ("versions", "v1"),
        ("versions", [1]),
        ("abuse_contact", ["mailto:a@b.example"]),
    ],
)
def test_a_member_of_the_wrong_type_makes_capabilities_invalid(name, value):
    with pytest.raises(ValueError, match=name):
        capabilities(**{name: value})


def test_capabilities_need_a_size():
    with pytest.raises(ValueError, match="max_message_size"):
        Capabilities.parse(b"{}")


@given(
    st.builds(
        Capabilities,
        st.integers(0, 2**63),
        st.integers(1, 1000),
        st.integers(0, 31_557_600),
        st.lists(st.sampled_from(["v1", "v2"])).map(tuple),
        st.none() | st.text("mailto:@ü"),
    )
)
def test_capabilities_round_trip(document):
    assert Capabilities.parse(document.encode()) == document


@pytest.mark.parametrize(
    ("cache_control", "age", "lifetime"),
    [
        ("", 0, 3600),
        ('Public, MAX-AGE="60"', 0, 60),
        ("s-maxage=5, max-age=60", 20, 40),
        ("max-age=60", 100, 0),
        ("max-age=31536000", 400, 86_000),
        ("max-age=0", 0, 0),
        ("max-age=60, no-store", 0, 0),
        ("no-cache", 0, 0),
    ],
)
def test_cache_lifetime(cache_control, age, lifetime):
    assert cache_lifetime(cache_control, age) == lifetime


def test_the_result_vector_is_read_and_reproduced(vector):
    document = vector("delivery-result.json")
    results = parse_results(json.dumps(document).encode())
    assert [(to.local, r.status, r.problem.known, r.retry_after) for to, r in results.items()] == [
        ("bob", Status.ACCEPTED, None, 0),
        ("nobody", Status.REJECTED, problems.RECIPIENT_NOT_FOUND, 0),
        ("carol", Status.DEFERRED, problems.MAILBOX_FULL, 3600),
    ]
    entries = [
        result_entry(
            to, r.status, r.problem.known and {"type": r.problem.uri}, r.retry_after or None
        )
        for to, r in results.items()
    ]
    assert json.loads(encode_results(entries)) == document


def test_a_result_names_the_recipient_as_the_sender_wrote_it():
    entry = result_entry(Mailbox.parse("Bob@B.Example"), Status.ACCEPTED)
    assert entry == {"recipient": "Bob@B.Example", "status": "accepted"}


def test_problem_members_of_the_wrong_type_are_ignored():
    assert Problem.read({"type": 1, "detail": [], "title": "T", "request_id": {}}) == Problem(
        "", "T"
    )
    assert Problem.read(["type"]) == Problem()


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [
        ({}, 0),
        ({"retry-after": " 120 "}, 120),
        ({"retry-after": "9" * 25}, LONGEST_WAIT),
        ({"retry-after": "-5"}, 0),
        ({"retry-after": "soon"}, 0),
        ({"retry-after": "Thu, 31 Dec 2026 12:02:00 GMT"}, 120),
        ({"retry-after": "Thursday, 31-Dec-26 12:02:00 GMT"}, 120),
        ({"retry-after": "Thu Dec 31 12:02:00 2026"}, 120),
        ({"retry-after": "Thu, 31 Dec 2026 11:00:00 GMT"}, 0),
        ({"retry-after": "Thu, 32 Dec 2026 12:02:00 GMT"}, 0),
        ({"retry-after": "31 Dec 2026 11:02:00 GMT", "date": "31 Dec 2026 11:00:00 GMT"}, 120),
    ],
)
def test_retry_after(fields, seconds):
    assert Response(503, fields, b"").retry_after(NOON) == seconds


def test_a_cached_response_is_not_a_slow_clock():
    fields = {"date": "Thu, 31 Dec 2026 11:00:00 GMT"}
    assert Response(200, fields, b"").clock_offset(NOON) == -3600
    assert Response(200, fields | {"age": "3600"}, b"").clock_offset(NOON) == 0
    assert Response(200, fields | {"age": "1800"}, b"").clock_offset(NOON - 3600) == 0
    assert Response(200, fields | {"age": "1800"}, b"").clock_offset(NOON - 4000) == 400
    assert Response(200, {}, b"").clock_offset(NOON) == 0


@given(st.text(st.characters(exclude_categories=())), st.integers(4, 40))
def test_inert_text_is_one_short_line_of_ascii(text, limit):
    line = sanitize(text, limit)
    assert len(line) <= limit and line.isascii() and line.isprintable()


def test_inert_text_stays_readable():
    assert sanitize("no\r\n\tsuch\x1b user ") == "no such? user"
    assert sanitize("a" * 20, 10) == "aaaaaaa..."
