"""Requests with one fault each, and the refusal that each must earn."""

from collections.abc import Iterator
from dataclasses import replace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from idmx_milter.admin.probe.delivery import NOWHERE, ProbeDelivery, nobody
from idmx_milter.admin.probe.report import Rule
from idmx_milter.admin.probe.session import ProbeSession
from idmx_milter.protocol.capabilities import Capabilities
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.key_id import KeyId
from idmx_milter.protocol.problems import INVALID_REQUEST, INVALID_SIGNATURE, POLICY_REJECTED
from idmx_milter.protocol.signature import Signer

MOST_RECIPIENTS_TRIED = 2000

# The rule's name and section, what is refused, and the request
Case = tuple[str, str, str, ProbeDelivery]


def _rule(name: str, section: str, what: str) -> Rule:
    return Rule(name, section, f"{what} is refused")


async def check_strangers(session: ProbeSession, domain: Domain) -> None:
    """What can be tried without a key."""
    stranger = Signer(KeyId("probe", Domain(NOWHERE)), Ed25519PrivateKey.generate())
    for name, section, what, unsigned in (
        ("unsigned", "signing §1", "an unsigned request", True),
        ("unknown-key", "signing §4.2", "a key that is not in DNS", False),
    ):
        delivery = replace(ProbeDelivery.of(stranger, nobody(domain)), unsigned=unsigned)
        await session.expect_refusal(_rule(name, section, what), delivery, INVALID_SIGNATURE)


async def check_bad_signatures(session: ProbeSession, domain: Domain, signer: Signer) -> None:
    for name, section, what, delivery in _bad_signatures(domain, signer):
        await session.expect_refusal(_rule(name, section, what), delivery, INVALID_SIGNATURE)


def _bad_signatures(domain: Domain, signer: Signer) -> Iterator[Case]:
    def good() -> ProbeDelivery:
        return ProbeDelivery.of(signer, nobody(domain))

    impostor = replace(signer, key=Ed25519PrivateKey.generate())
    yield "wrong-key", "signing §7", "a signature by another key", replace(good(), signer=impostor)
    yield "algorithm", "signing §2.1", "another algorithm", replace(good(), algorithm="hmac-sha256")
    yield "digest", "signing §2.2", "a wrong Content-Digest", replace(good(), digest_of=b"")
    partial = replace(good(), uncovered="idempotency-key")
    yield "components", "signing §2.3", "a signature that lacks a component", partial
    yield "tag", "signing §2.4", "another tag", replace(good(), tag="probe")
    elsewhere = replace(good(), signed_for=NOWHERE)
    yield "authority", "signing §2.5", "a signature made for another server", elsewhere
    forged = ProbeDelivery.of(signer, nobody(domain), envelope={"from": nobody(NOWHERE)})
    yield "sender-domain", "signing §2.5", "a sender outside the signing domain", forged
    yield "too-old", "signing §3", "a signature six minutes old", replace(good(), age=360)
    yield "too-new", "signing §3", "a signature six minutes ahead", replace(good(), age=-360)


async def check_bad_requests(
    session: ProbeSession, domain: Domain, signer: Signer, limits: Capabilities
) -> None:
    for name, section, what, delivery in _bad_requests(domain, signer):
        await session.expect_refusal(_rule(name, section, what), delivery, INVALID_REQUEST)

    rule = _rule("too-many-recipients", "delivery §6", "more than max_recipients")
    if limits.max_recipients < MOST_RECIPIENTS_TRIED:
        crowd = [nobody(domain) for _ in range(limits.max_recipients + 1)]
        await session.expect_refusal(rule, ProbeDelivery.of(signer, *crowd), INVALID_REQUEST)
    else:
        session.report.skip(rule, f"{limits.max_recipients} are too many to try")

    # Where a request breaks two rules, or the draft names no problem, either refusal is right.
    await session.expect_refusal(
        _rule("two-domains", "delivery §3", "an envelope for two domains"),
        ProbeDelivery.of(signer, nobody(domain), nobody(NOWHERE)),
        INVALID_REQUEST,
        POLICY_REJECTED,
    )
    await session.expect_refusal(
        _rule("key-syntax", "delivery §4", "a malformed Idempotency-Key"),
        replace(ProbeDelivery.of(signer, nobody(domain)), key="not a key"),
        INVALID_REQUEST,
        INVALID_SIGNATURE,
    )
    await session.expect_refusal(
        _rule("foreign-domain", "delivery §3", "mail for a domain that is not the server's"),
        ProbeDelivery.of(signer, nobody(NOWHERE)),
        POLICY_REJECTED,
    )


def _bad_requests(domain: Domain, signer: Signer) -> Iterator[Case]:
    to = nobody(domain)
    halved = ProbeDelivery.of(signer, to).without_second_part()
    yield "one-part", "delivery §2", "a body of one part", halved
    yield "no-recipient", "delivery §3", "an envelope without recipients", ProbeDelivery.of(signer)
    yield "duplicate", "delivery §3", "a recipient listed twice", ProbeDelivery.of(signer, to, to)
    yield "mailbox", "delivery §3.1", "an invalid mailbox", ProbeDelivery.of(signer, f"a..{to}")
