"""Each fault of a receiver's answers breaks its own rule, and no other."""

import re
import time

import pytest

from tests.integration.probe.faulty import CAPABILITIES, Faulty
from tests.lab import answers

SIGNED = ("--recipient", "bob@b.test")


@pytest.fixture(scope="module")
def receiver(prober):
    return prober.receiver("b.test")


@pytest.fixture
def serve(prober, receiver):
    def serve(**fault):
        model = Faulty("b.test", prober.signer, **fault)
        receiver.answers, receiver.capabilities = [model.post], model.get
        receiver.posts.clear()
        return model

    return serve


def fails(*rules):
    return dict.fromkeys(rules, "fail")


def test_a_correct_receiver_passes_and_delivers_one_message(prober, serve, receiver):
    model = serve()
    assert prober.faults("b.test", *SIGNED) == {}
    assert model.delivered == ["bob@b.test"]
    # Whatever a faulty receiver lets through, only the delivery and its repeat name a real user.
    assert len([post for post in receiver.posts if b"bob@" in post.body]) == 2


def test_without_a_recipient_our_key_is_not_used(prober, serve, receiver):
    serve()
    assert prober.faults("b.test") == {}
    assert receiver.posts and not any("a.test" in str(post.headers) for post in receiver.posts)


UNSIGNED_FAULTS = [
    ({"members": {"max_message_size": "big"}}, fails("capabilities", "usable")),
    ({"members": {"max_message_size": 10_240_000}}, fails("size-floor")),
    ({"members": {"max_recipients": 99}}, fails("recipients-floor")),
    ({"members": {"versions": ["v2"]}}, fails("versions", "refusal-lists-versions")),
    ({"members": {"abuse_contact": "abuse@b.test"}}, fails("abuse-contact")),
    ({"members": {"abuse_contact": "mailto:abuse@b.test?subject=x"}}, fails("abuse-contact")),
    ({"members": {"abuse_contact": "mailto:abuse@b.test", "future": 1}}, {}),
    ({"members": {"discovery_pin_max_age": 0}}, {"pin-age": "warn"}),
    ({"headers": {"content-type": "text/plain"}}, fails("capabilities-media-type")),
    ({"headers": {"cache-control": "public"}}, {"cache-control": "warn"}),
    ({"headers": {"date": "Thu, 01 Jan 2015 00:00:00 GMT"}}, {"clock": "warn"}),
    ({"unknown_version": answers.respond(404)}, fails("unknown-version")),
    ({"unknown_version": answers.respond(200, CAPABILITIES)}, fails("unknown-version")),
    ({"unknown_version": answers.problem(400, "unsupported_version")}, fails("unknown-version")),
    (
        {"unknown_version": answers.problem(404, "unsupported_version")},
        fails("refusal-lists-versions"),
    ),
    ({"unknown_version": answers.problem(429, "rate_limited")}, {"unknown-version": "skip"}),
    ({"unknown_version": answers.hang_up}, fails("unknown-version")),
    ({"problem_type": "application/json"}, fails("problem-media-type")),
    ({"overlooks": "no signature-input"}, fails("unsigned")),
    ({"overlooks": "no such key"}, fails("unknown-key")),
]


@pytest.mark.parametrize(("fault", "expected"), UNSIGNED_FAULTS)
def test_a_fault_that_shows_without_a_key(prober, serve, fault, expected):
    serve(**fault)
    assert prober.faults("b.test") == expected


def is_old(exchange):
    created = re.search(r"created=(\d+)", exchange.headers.get("signature-input", ""))
    return created and 120 < time.time() - int(created[1]) < 300


def each(**members):
    return lambda results: [result | members for result in results]


SIGNED_FAULTS = [
    ({"overlooks": "does not match the key"}, fails("wrong-key", "authority")),
    ({"overlooks": "alg="}, fails("algorithm")),
    ({"overlooks": "does not match the body"}, fails("digest")),
    ({"overlooks": "must cover"}, fails("components")),
    ({"overlooks": "tag="}, fails("tag")),
    ({"overlooks": "cannot sign for"}, fails("sender-domain")),
    ({"overlooks": "off the clock"}, fails("too-old", "too-new")),
    ({"overlooks": "two parts"}, {"one-part": "fail", "key-kept-free": "skip"}),
    ({"overlooks": "1 to 100"}, fails("no-recipient", "too-many-recipients")),
    ({"overlooks": "listed twice"}, fails("duplicate")),
    ({"overlooks": "local part"}, fails("mailbox")),
    ({"overlooks": "another domain"}, fails("two-domains")),
    ({"overlooks": "not ours"}, fails("foreign-domain")),
    ({"overlooks": "key syntax"}, fails("key-syntax")),
    ({"overlooks": "key in use"}, fails("conflict")),
    ({"replay": "fresh"}, fails("replay")),
    ({"replay": "refused"}, fails("replay")),
    ({"records_refusals": True}, fails("key-kept-free")),
    ({"refuses": lambda post: b"bob@" in post.body}, fails("delivery")),
    ({"refuses": lambda post: not post.body.startswith(b"--")}, fails("mime-extras")),
    ({"refuses": lambda post: b'"probe":' in post.body}, fails("unknown-fields")),
    ({"refuses": lambda post: b'"from":null' in post.body}, fails("null-sender")),
    ({"refuses": lambda post: "," in post.headers["content-digest"]}, fails("other-signatures")),
    ({"refuses": is_old}, fails("clock-window")),
    ({"edit": lambda results: results[::-1]}, fails("results")),
    ({"edit": lambda results: results[1:]}, fails("results")),
    ({"edit": lambda results: results * 2}, fails("results")),
    ({"edit": lambda results: None}, fails("results")),
    ({"edit": each(problem=None)}, fails("result-problems")),
    ({"edit": each(problem={"type": answers.PROBLEMS + "mailbox_full"})}, fails("result-problems")),
    ({"edit": each(status="accepted")}, {"unknown-user": "warn"}),
    ({"edit": each(status="rejected", problem={"type": "x:y"})}, {"accepted": "warn"}),
    (
        {"edit": each(status="ok", problem={"type": "x:y"})},
        {"results": "fail", "accepted": "warn", "unknown-user": "warn"},
    ),
]


@pytest.mark.parametrize(("fault", "expected"), SIGNED_FAULTS)
def test_a_fault_that_shows_with_a_key(prober, serve, fault, expected):
    serve(**fault)
    assert prober.faults("b.test", *SIGNED) == expected


def test_sizes_at_the_floor_and_just_over_the_limit(prober, serve, receiver):
    floor = CAPABILITIES["max_message_size"]
    serve(overlooks="too large", refuses=lambda post: len(post.body) > 10_240_000)
    assert prober.faults("b.test", *SIGNED, "--large") == fails("takes-25-mib", "too-large")
    assert sorted(len(post.body) for post in receiver.posts)[-2:] == [floor, floor + 1]


def test_each_rule_is_one_line_whatever_the_receiver_says(prober, serve):
    serve(unknown_version=answers.problem(403, "policy_rejected", detail="no\r\n\x1b[2Jway"))
    done = prober.run("B.Test.")
    assert done.status == 1
    assert "  ok   SHOULD discovery §4     TLS 1.2 is refused\n" in done.out
    assert (
        "  FAIL MUST   errors §2        an unknown version is refused:"
        " expected 404 unsupported_version, got 403 policy_rejected: no ?[2Jway\n"
    ) in done.out
    assert re.search(r"\nb\.test fails: \d+ ok, 1 fail, 0 warn, 0 skip\.\n$", done.out)
