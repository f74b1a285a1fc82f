"""Correct deliveries: their results, idempotency and size."""

from dataclasses import replace
from typing import Any

from idmx_milter.admin.probe.delivery import ProbeDelivery, nobody
from idmx_milter.admin.probe.report import ProbeReport, Rule
from idmx_milter.admin.probe.session import ProbeSession, describe
from idmx_milter.protocol import documents, problems
from idmx_milter.protocol.capabilities import MESSAGE_SIZE_FLOOR, Capabilities
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.response import Response
from idmx_milter.protocol.results import Result, Status, parse_results
from idmx_milter.protocol.signature import Signer

LARGEST_UPLOAD = 128 * 1024 * 1024

DELIVERY = Rule("delivery", "delivery §5.2", "a signed delivery is answered with 200")
RESULTS = Rule("results", "delivery §5.2", "there is one result for each recipient, in order")
PROBLEMS = Rule("result-problems", "delivery §5.2", "each failed result has a fitting problem")
ACCEPTED = Rule("accepted", "delivery §5.2", "the given recipient is accepted", "SHOULD")
UNKNOWN_USER = Rule("unknown-user", "delivery §5.2", "an unknown user is rejected", "SHOULD")
REPLAY = Rule("replay", "delivery §4", "a repeated request gets the original response")
CONFLICT = Rule("conflict", "delivery §4", "other content under the same key is refused")
KEY_KEPT_FREE = Rule("key-kept-free", "delivery §4", "a refused request does not use up its key")
MIME_EXTRAS = Rule("mime-extras", "delivery §2", "preamble, epilogue and part headers are ignored")
UNKNOWN_FIELDS = Rule("unknown-fields", "delivery §3", "unknown envelope fields are ignored")
NULL_SENDER = Rule("null-sender", "delivery §3", "the null sender is taken")
OTHER_SIGNATURES = Rule(
    "other-signatures", "signing §2.4", "other signatures and digests are ignored"
)
CLOCK_WINDOW = Rule("clock-window", "signing §3", "a signature three minutes old is taken")
TAKES_FLOOR = Rule("takes-25-mib", "errors §7", "a body of 25 MiB is taken")
TOO_LARGE = Rule("too-large", "errors §7", "a body over max_message_size is refused")


async def check_delivery(session: ProbeSession, signer: Signer, recipient: Mailbox) -> bool:
    """Sends the one message that is meant to arrive. Returns whether our signature is taken."""
    report = session.report
    unknown = Mailbox.parse(nobody(recipient.domain))
    # The unknown one comes first, which shows a receiver that groups its results by status.
    delivery = ProbeDelivery.of(signer, str(unknown), str(recipient))
    if not (first := await session.post(DELIVERY, delivery)):
        return False
    if not report.check(DELIVERY, None if first.status == 200 else f"got {describe(first)}"):
        return False
    _check_results(report, first, unknown, recipient)

    if again := await session.post(REPLAY, delivery):
        if again.status == 200:
            report.check(REPLAY, None if again.body == first.body else "the body differs")
        else:
            session.unexpected(REPLAY, again, "200")
    other = replace(ProbeDelivery.of(signer, str(unknown)), key=delivery.key)
    await session.expect_refusal(CONFLICT, other, problems.IDEMPOTENCY_CONFLICT)
    return True


def _check_results(
    report: ProbeReport, response: Response, unknown: Mailbox, given: Mailbox
) -> None:
    try:
        results = parse_results(response.body)
    except ValueError as error:
        report.check(RESULTS, str(error))
        return
    # A sender reads leniently; the rule is about what was written.
    entries: list[Any] = documents.decode_object(response.body)["results"]
    if list(results) != [unknown, given] or len(entries) != len(results):
        report.check(RESULTS, f"expected {unknown}, then {given}; got {entries}")
        return
    statuses = [entry["status"] for entry in entries]
    valid = set(statuses) <= set(Status)
    report.check(RESULTS, None if valid else f"the statuses are {statuses}")
    report.check(PROBLEMS, next(filter(None, map(_problem_fault, results.values())), None))
    for rule, result, expected in (
        (ACCEPTED, results[given], Status.ACCEPTED),
        (UNKNOWN_USER, results[unknown], Status.REJECTED),
    ):
        said = f"it was {result.status} {result.problem.uri} {result.problem.detail}"
        report.check(rule, None if result.status is expected else said)


def _problem_fault(result: Result) -> str | None:
    known = result.problem.known
    if result.status is Status.ACCEPTED:
        return None
    if not result.problem.uri:
        return f"a {result.status} result has no problem type"
    if known and known.temporary != (result.status is Status.DEFERRED):
        return f"{known.identifier} cannot make a result {result.status}"
    return None


async def check_tolerance(session: ProbeSession, domain: Domain, signer: Signer) -> None:
    """What a receiver must take from other implementations."""

    def good(**envelope: object) -> ProbeDelivery:
        return ProbeDelivery.of(signer, nobody(domain), envelope=envelope)

    await _expect_200(session, MIME_EXTRAS, good().as_others_write_it())
    await _expect_200(session, UNKNOWN_FIELDS, good(probe={"unknown": [1]}))
    await _expect_200(session, NULL_SENDER, good(**{"from": None}))
    await _expect_200(session, OTHER_SIGNATURES, replace(good(), extras=True))
    await _expect_200(session, CLOCK_WINDOW, replace(good(), age=180))

    mended = good()
    if refusal := await session.post(KEY_KEPT_FREE, mended.without_second_part()):
        if refusal.status == 200:
            session.report.skip(KEY_KEPT_FREE, "a malformed request was not refused")
        else:
            await _expect_200(session, KEY_KEPT_FREE, mended)


async def check_sizes(
    session: ProbeSession, domain: Domain, signer: Signer, limits: Capabilities
) -> None:
    to = nobody(domain)
    await _expect_200(session, TAKES_FLOOR, ProbeDelivery.of(signer, to, size=MESSAGE_SIZE_FLOOR))
    if limits.max_message_size < LARGEST_UPLOAD:
        oversized = ProbeDelivery.of(signer, to, size=limits.max_message_size + 1)
        await session.expect_refusal(TOO_LARGE, oversized, problems.MESSAGE_TOO_LARGE)
    else:
        session.report.skip(TOO_LARGE, f"{limits.max_message_size} bytes are too many to try")


async def _expect_200(session: ProbeSession, rule: Rule, delivery: ProbeDelivery) -> None:
    if response := await session.post(rule, delivery):
        if response.status == 200:
            session.report.check(rule, None)
        else:
            session.unexpected(rule, response, "200")
