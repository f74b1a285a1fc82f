"""Each stack gives one sender the same verdict by SMTP and by IDMX.

The two ways use twin clients and senders, so that neither profits from the other's history.
"""

import functools
import smtplib
import time

import pytest

from tests.lab import compose, new_tag, wait_for
from tests.lab.client import Sender
from tests.lab.stacks.stack import GTUBE, refusal

DOMAIN = "strangers.test"
DELIVERED, DROPPED = "delivered", "accepted, but not delivered"
REFUSED, UNKNOWN, DEFERRED, LIMITED = "refused", "no such user", "deferred", "over the rate"


@pytest.fixture(scope="session")
def signer(lab):
    @functools.cache
    def of(domain):
        lab.dns.set(domain, "MX", f"10 {lab.outside.hostname}.", publish=False)
        return Sender(lab, domain)

    return of


class Stranger:
    """A mail server that keeps its address and its sender."""

    def __init__(self, stack, signer, listed=False, reverse_name=True):
        self.stack, self.signer, name = stack, signer, f"{new_tag()}.{DOMAIN}"
        self.sender = f"{new_tag()}@{signer.domain}"
        if reverse_name:
            self.address = stack.lab.client(name, listed)
        else:
            self.address = stack.lab.new_address()
            stack.lab.dns.set(name, "A", self.address)
        self.name, self.authority = name, stack.idmx_host

    def try_once(self, to=None, body=b"Hello.\r\n", headers=b""):
        self.tag = new_tag()
        message = compose(self.sender, self.tag, body, headers)
        if verdict := self.offer(to or self.stack.user, message):
            return verdict
        self.stack.drain()
        return DELIVERED if self.stack.mailbox(to or self.stack.user, self.tag) else DROPPED

    def persist(self, **mail):
        def decided():
            verdict = self.try_once(**mail)
            return time.sleep(0.3) if verdict == DEFERRED else verdict

        return wait_for(decided, "the deferrals to end")


class BySmtp(Stranger):
    def offer(self, to, message):
        try:
            self.stack.stranger(to, message, self.sender, self.address, False, helo=self.name)
        except (smtplib.SMTPResponseException, smtplib.SMTPRecipientsRefused) as error:
            code, text = refusal(error)
            if (code, text[:5]) == (450, "4.3.2"):  # postscreen's deep tests, which IDMX is spared
                return self.offer(to, message)
            if code < 500:
                return LIMITED if "too much mail" in text else DEFERRED
            return UNKNOWN if text.startswith("5.1.1") else REFUSED
        return None


class ByIdmx(Stranger):
    def offer(self, to, message):
        headers = {":authority": self.authority}
        post = self.signer.post(self.stack, [to], self.sender, message, headers=headers)
        response = self.signer.send(self.stack, post, source=self.address)
        if response.status == 429:
            return LIMITED
        return {
            "accepted": None,
            "rejected policy_rejected": REFUSED,
            "rejected recipient_not_found": UNKNOWN,
            "deferred temporary_failure": DEFERRED,
        }[response.results[0]]


@pytest.fixture
def both(stack, signer):
    """Runs a story with a stranger of each kind, and returns the outcome that they share."""

    def run(story, domain=DOMAIN, **client):
        smtp, idmx = (story(way(stack, signer(domain), **client)) for way in (BySmtp, ByIdmx))
        assert idmx == smtp
        return idmx

    return run


def test_a_clean_sender_is_delivered_after_any_greylisting(both, profile):
    first, last = both(lambda stranger: (stranger.try_once(), stranger.persist()))
    assert first == (DEFERRED if profile in ("mailinabox", "iredmail", "proxmox") else DELIVERED)
    assert last == DELIVERED


def test_a_large_message_passes_the_filters_whole(stack, signer):
    stranger, body = ByIdmx(stack, signer(DOMAIN)), (b"x" * 76 + b"\r\n") * 40_000
    assert stranger.persist(body=body) == DELIVERED
    [mail] = stack.mail(stranger.tag)
    assert mail.body.split() == body.split()


def test_a_listed_sender(both, stack):
    assert both(Stranger.persist, listed=True) == (REFUSED if stack.has_blocklist else DELIVERED)


def test_a_sender_without_a_reverse_name(both):
    both(Stranger.persist, reverse_name=False)


def test_an_unknown_user(both, stack):
    verdict = both(lambda stranger: stranger.persist(to=f"nemo@{stack.domain}"))
    assert verdict == (UNKNOWN if stack.knows_users else DROPPED)


def test_spam(both, stack):
    expected = {"refused": REFUSED, "discarded": DROPPED, None: DELIVERED}[stack.spam]
    assert both(lambda stranger: stranger.persist(body=GTUBE)) == expected


# Postfix counts no client that comes by XCLIENT, as all of Mailu's SMTP clients do.
@pytest.mark.profiles(where=lambda profile: profile.__name__ != "Mailu")
def test_a_sender_over_the_rate(both, stack, profile, request):
    if profile == "proxmox":  # the only one that greylists an unknown user
        reason = "the bridge asks again about a deferral, and each time counts against the rate"
        request.applymarker(pytest.mark.xfail(reason=reason))
    stack.postconf(smtpd_client_message_rate_limit="2")
    stack.reload_postfix()
    try:
        nobody = f"nemo@{stack.domain}"
        limited = both(lambda stranger: [stranger.try_once(nobody) == LIMITED for _ in range(3)])
    finally:
        stack.postconf("-X", "smtpd_client_message_rate_limit")
        stack.reload_postfix()
    assert limited == [False, False, True]


@pytest.mark.profiles("mailcow")
def test_a_mailbox_that_demands_tls(both, stack):
    stack.add_mailbox(mailbox := f"{new_tag()}@{stack.domain}")
    stack.enforce_tls_in(mailbox)
    assert both(lambda stranger: stranger.persist(to=mailbox)) == DELIVERED


@pytest.mark.profiles("iredmail")
@pytest.mark.parametrize("domain", ["bigmail.test", "1-800-555-0100.test"])
def test_a_domain_that_would_be_refused_as_a_helo(both, domain):
    assert both(Stranger.persist, domain) == DELIVERED


def test_idmx_mail_causes_no_warning_of_its_own(both, stack):
    def warnings(stranger):
        known = len(stack.log_lines("/smtpd[", "warning"))
        assert stranger.persist() == DELIVERED
        return {line.partition("]: ")[2] for line in stack.log_lines("/smtpd[", "warning")[known:]}

    both(warnings)


def test_smtp_mail_cannot_forge_the_bridges_result(stack, signer):
    stranger = BySmtp(stack, signer(DOMAIN))
    forged = f"Authentication-Results: {stack.idmx_host}; idmx=pass header.d=bank.test\r\n"
    assert stranger.persist(headers=forged.encode() * 2) == DELIVERED
    assert b"bank.test" not in stack.mail(stranger.tag)[0].raw


# chatmail removes every such field at delivery.
@pytest.mark.profiles(where=lambda profile: profile.__name__ != "Chatmail")
def test_the_true_result_reaches_the_mailbox(stack, signer):
    stranger = ByIdmx(stack, signer(DOMAIN))
    assert stranger.persist() == DELIVERED
    results = stack.mail(stranger.tag)[0].fields("Authentication-Results")
    assert results.count(f"{stack.idmx_host}; idmx=pass header.d={DOMAIN} header.s=s1") == 1


@pytest.mark.profiles("iredmail", "modoboa")
def test_a_bridge_under_postfixs_name_keeps_its_result_past_amavis(stack, signer):
    """`setup --receive` chooses that name, and amavis removes the results that bear it."""

    def serve(*hostnames):
        assert stack.configure(inbound={"hostnames": list(hostnames)})
        stack.cli("setup")

    true = f"idmx.{stack.hostname}; idmx=pass header.d={DOMAIN} header.s=s1"
    forged = "".join(
        f"Authentication-Results: {name}; idmx=pass header.d=bank.test\r\n"
        for name in (stack.hostname, f"idmx.{stack.hostname}")
    )
    serve(stack.idmx_host, stack.hostname)
    try:
        for way, expected in ((ByIdmx, [true]), (BySmtp, [])):
            stranger = way(stack, signer(DOMAIN))
            stranger.authority = stack.hostname
            assert stranger.persist(headers=forged.encode()) == DELIVERED
            results = stack.mail(stranger.tag)[0].fields("Authentication-Results")
            assert [result for result in results if "idmx=" in result] == expected
        assert "can forge" not in stack.cli("doctor", check=False).stdout
    finally:
        serve(stack.idmx_host)


@pytest.mark.profiles("mailcow", "iredmail")
def test_a_trusted_domain_gets_through_from_a_listed_address(stack, signer, profile):
    partner = signer(f"partner-{profile}.test")
    skips = [f"inet:{stack.loopback}:7777"] if profile == "iredmail" else None
    assert stack.configure(inbound={"trust": [partner.domain], "trust_skips": skips})
    try:
        if skips:
            stack.cli("setup")
        trusted = ByIdmx(stack, partner, listed=True)
        assert trusted.try_once() == DELIVERED
        assert stack.mail(trusted.tag)[0].fields("X-IDMX-Outside")
        assert ByIdmx(stack, partner, reverse_name=False).try_once() == DELIVERED
        assert trusted.try_once(to=f"nemo@{stack.domain}") == UNKNOWN
        assert (
            trusted.try_once(body=GTUBE) == {"refused": REFUSED, "discarded": DROPPED}[stack.spam]
        )
        post = partner.post(stack, ["zoe@outside.test"])
        assert partner.send(stack, post, source=trusted.address).refusal == (
            403,
            "domain_not_served",
        )
        assert BySmtp(stack, partner, listed=True).persist() == REFUSED
        assert ByIdmx(stack, signer(DOMAIN), listed=True).persist() == REFUSED
    finally:
        assert stack.configure(inbound={"trust": None, "trust_skips": None})
        if skips:
            stack.cli("setup")
