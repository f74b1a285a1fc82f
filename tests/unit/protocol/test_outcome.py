import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.outcome import Kind, read_answer, too_large, took_nothing
from idmx_milter.protocol.problems import PROBLEM_TYPES
from idmx_milter.protocol.response import Response
from tests.lab.answers import PROBLEMS, result

BOB, CAROL = "bob@b.example", "carol@b.example"


def outcomes(status, document, fields=None):
    """For Bob and Carol."""
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    recipients = [Mailbox.parse(BOB), Mailbox.parse(CAROL)]
    found = read_answer(Response(status, fields or {}, body), recipients, "idmx.b.example", 0)
    assert list(found) == recipients
    return list(found.values())


REQUEST_LEVEL = [
    (400, "invalid_request", Kind.REJECTED, "5.5.2"),
    (401, "invalid_signature", Kind.REJECTED, "5.7.7"),
    (403, "policy_rejected", Kind.REJECTED, "5.7.1"),
    (404, "unsupported_version", Kind.NOT_IDMX, "2.0.0"),
    (409, "idempotency_conflict", Kind.REJECTED, "5.5.0"),
    (413, "message_too_large", Kind.REJECTED, "5.3.4"),
    (429, "rate_limited", Kind.UNSETTLED, "4.7.0"),
    (503, "temporary_failure", Kind.UNREACHABLE, "4.3.0"),
    # An unknown type goes by the class of its status.
    (418, "brand_new", Kind.REJECTED, "5.0.0"),
    (429, "brand_new", Kind.REJECTED, "5.0.0"),
    (507, "brand_new", Kind.UNREACHABLE, "4.3.0"),
    # A known type under the wrong status neither bounces on a 5xx nor opens the way to SMTP.
    (503, "rate_limited", Kind.UNSETTLED, "4.7.0"),
    (500, "policy_rejected", Kind.UNSETTLED, "4.7.1"),
    (400, "temporary_failure", Kind.UNSETTLED, "4.3.0"),
    (403, "unsupported_version", Kind.REJECTED, "5.5.5"),
]
PER_RECIPIENT = [
    ("accepted", None, Kind.ACCEPTED, "2.0.0"),
    ("rejected", "policy_rejected", Kind.REJECTED, "5.7.1"),
    ("rejected", "recipient_not_found", Kind.REJECTED, "5.1.1"),
    ("deferred", "rate_limited", Kind.DEFERRED, "4.7.0"),
    ("deferred", "mailbox_full", Kind.DEFERRED, "4.2.2"),
    ("deferred", "temporary_failure", Kind.DEFERRED, "4.3.0"),
    # The status decides, whatever the problem.
    ("rejected", "brand_new", Kind.REJECTED, "5.0.0"),
    ("rejected", None, Kind.REJECTED, "5.0.0"),
    ("rejected", "mailbox_full", Kind.REJECTED, "5.2.2"),
    ("rejected", "unsupported_version", Kind.REJECTED, "5.5.5"),
    ("deferred", "brand_new", Kind.DEFERRED, "4.3.0"),
    ("deferred", "recipient_not_found", Kind.DEFERRED, "4.1.1"),
    ("quarantined", None, Kind.DEFERRED, "4.3.0"),
    ("Accepted", None, Kind.DEFERRED, "4.3.0"),
]


def test_the_tables_cover_every_problem_type():
    tested = {row[1] for row in REQUEST_LEVEL + PER_RECIPIENT} - {None, "brand_new"}
    assert tested == {problem_type.identifier for problem_type in PROBLEM_TYPES}


@pytest.mark.parametrize(("status", "identifier", "kind", "dsn"), REQUEST_LEVEL)
def test_a_request_level_problem_applies_to_everyone(status, identifier, kind, dsn):
    bob, carol = outcomes(status, {"type": PROBLEMS + identifier})
    assert (bob.kind, bob.dsn) == (kind, dsn)
    assert carol == bob


@pytest.mark.parametrize(
    ("statuses", "kind"),
    [
        ((500, 502, 503, 504), Kind.UNREACHABLE),
        ((200, 204, 301, 308, 400, 401, 403, 404, 408, 413, 421), Kind.UNREACHABLE),
        ((429,), Kind.UNSETTLED),
    ],
)
def test_a_status_without_a_problem_document(statuses, kind):
    for status in statuses:
        for body in (b"", b"<html>", b"[]", b'{"results":[{', {"results": {}}, {"type": "error"}):
            assert [outcome.kind for outcome in outcomes(status, body)] == [kind, kind]


@pytest.mark.parametrize("document", [{}, {"type": "about:blank"}, {"type": "https://cdn.test/1"}])
def test_a_gateways_own_problem_document_bounces_nothing(document):
    declared = {"content-type": "application/problem+json"}
    kinds = [outcomes(status, document, declared)[0].kind for status in (403, 404, 429)]
    assert kinds == [Kind.UNREACHABLE, Kind.UNREACHABLE, Kind.UNSETTLED]


def test_a_redirect_bounces_nothing():
    assert outcomes(308, {"type": PROBLEMS + "policy_rejected"})[0].kind is Kind.UNREACHABLE


def test_which_answers_leave_no_doubt():
    bare = [
        status for status in (200, 204, 308, 404, 502) if took_nothing(Response(status, {}, b""))
    ]
    document = json.dumps({"type": PROBLEMS + "temporary_failure"}).encode()
    assert (bare, took_nothing(Response(503, {}, document))) == ([308, 404], True)


@pytest.mark.parametrize(("status", "identifier", "kind", "dsn"), PER_RECIPIENT)
def test_a_result_applies_to_its_recipient(status, identifier, kind, dsn):
    bob, carol = outcomes(200, {"results": [result(BOB, status, identifier), result(CAROL)]})
    assert (bob.kind, bob.dsn, carol.kind) == (kind, dsn, Kind.ACCEPTED)


@pytest.mark.parametrize(("status", "results"), [(200, []), (202, [result(BOB), result(CAROL)])])
def test_results_that_settle_nothing(status, results):
    assert [each.kind for each in outcomes(status, {"results": results})] == [Kind.UNSETTLED] * 2


@pytest.mark.parametrize(
    "for_bob",
    [
        [],
        [None, "accepted"],
        [{"status": "accepted"}],
        [{"recipient": BOB}],
        [result(BOB, True)],
        [result("Bob@b.example"), result("bob@c.example"), result("bob")],
        [result(BOB), result(BOB, "rejected"), result(BOB)],
    ],
)
def test_nobody_is_delivered_without_an_accepted_of_their_own(for_bob):
    bob, carol = outcomes(200, {"results": [*for_bob, result(CAROL)]})
    assert (bob.kind, carol.kind) == (Kind.UNSETTLED, Kind.ACCEPTED)


def test_results_are_matched_by_recipient_not_by_position():
    entries = [result("carol@B.EXAMPLE", future=1), result(BOB, "rejected")]
    bob, carol = outcomes(200, {"results": entries, "future": {}})
    assert (bob.kind, carol.kind) == (Kind.REJECTED, Kind.ACCEPTED)


@pytest.mark.parametrize(
    ("asked", "wait"), [(90, 90), (-1, 0), ("90", 0), (True, 0), (1e99, 2**31)]
)
def test_a_result_may_ask_for_a_wait(asked, wait):
    bob, carol = outcomes(200, {"results": [result(BOB, "deferred", retry_after=asked)]})
    assert (bob.retry_after, carol.retry_after) == (wait, 0)


@pytest.mark.parametrize("status", [429, 503])
def test_a_response_may_ask_for_a_wait(status):
    assert outcomes(status, b"", {"retry-after": "90"})[0].retry_after == 90


def test_the_author_is_told_who_said_what():
    problem = {"type": PROBLEMS + "policy_rejected", "detail": "no\r\n250 OK", "request_id": "r1"}
    text = outcomes(403, problem)[0].text
    assert text.endswith("idmx.b.example (HTTP 403) said policy_rejected: no 250 OK (request r1)")


def test_a_message_over_the_advertised_size_bounces():
    outcome = too_large("idmx.b.example", 11, 10)
    assert (outcome.kind, outcome.dsn) == (Kind.REJECTED, "5.3.4")
    assert "11 bytes exceed its limit of 10" in outcome.text


@given(st.integers(100, 599), st.text() | st.just("\r\n%s\0é" * 500))
def test_any_answer_fits_one_smtp_reply(status, text):
    problem = {"type": text, "detail": text, "request_id": text}
    document = problem | {"results": [result(BOB, "rejected", problem=problem)]}
    for outcome in outcomes(status, document):
        assert outcome.text.isascii() and outcome.text.isprintable() and len(outcome.text) < 500
        assert outcome.dsn[0] == ("5" if outcome.kind is Kind.REJECTED else "4")
