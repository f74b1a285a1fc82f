"""With default settings each stack sends by IDMX, as `doctor` and docs/stacks.md say it does."""

import contextlib
import functools
import re
import smtplib
import tomllib
from pathlib import Path

import pytest

from tests.lab import OUTSIDE, new_tag, wait_for
from tests.lab.opendkim import dkim_verifies
from tests.lab.stacks.dovecot import PASSWORD
from tests.lab.stacks.stack import refusal
from tests.stacks.peers import BY_SMTP, DIRECTLY, QUEUED, Peers, signer_of

MANUAL = Path(__file__).parents[2] / "docs" / "stacks.md"
IN_THE_MANUAL = {"directly": DIRECTLY, "queued": QUEUED, "SMTP": BY_SMTP}
PRIVATE = b"User-Agent: private\r\nX-Mailer: private\r\nX-Originating-IP: private\r\n"
BODY = "Grüße\r\n.\r\n..\r\nFrom here on \t\r\n\r\n".encode()
EIGHT_BIT = (
    b"MIME-Version: 1.0\r\nContent-Type: text/plain; charset=utf-8\r\n"
    b"Content-Transfer-Encoding: 8bit\r\n"
)


@pytest.fixture(scope="module")
def peers(lab):
    return Peers(lab)


@pytest.fixture(scope="module")
def senders(lab, servers, peers):
    @functools.cache
    def sender(profile):
        if profile == "chatmail":  # it has a transport of its own
            stack = lab.stack(profile, "overriding-chatmail.test")
            stack.switch_on(config={"outbound": {"override_relayhost": True}})
        else:
            stack = servers(profile, True)
        stack.wait_for_border()
        stack.cli("discover", peers.own, peers.hosted, peers.old)
        return stack

    return sender


@pytest.fixture
def stack(senders, profile):
    return senders(profile)


@pytest.fixture(scope="module")
def without_us(servers, peers):
    """The sample, as it leaves the stack without the product."""

    @functools.cache
    def arrived(profile, by):
        plain = servers(profile, False)
        return plain, sample(plain, peers, peers.own, by)[1]

    return arrived


def sample(stack, peers, domain, by):
    headers = PRIVATE + EIGHT_BIT + b"Bcc: hidden@outside.test\r\nX-Folded: a\r\n\tb\r\n"
    return peers.arrival(stack.send(peers.address(domain), BODY, headers, by=by))


def essence(stack, mail):
    """All that does not differ from one message to the next, or tell the way that it took."""
    varying = rb"(?i)received|dkim-signature|date|return-path|delivered-to|x-original-to"
    head = re.sub(rb"tag[0-9a-f]{12}", b"tag", mail.head).replace(stack.domain.encode(), b"ours")
    # Where amavis folds this field depends on the length of the host's name.
    head = re.sub(
        rb"(?m)^Authentication-Results:.*(\n .*)+", lambda m: m[0].replace(b"\n", b""), head
    )
    fields = [
        re.sub(rb"(?s)\A(X-Rspamd-Queue-Id|X-Last-TLS-Session-Version):.*", rb"\1", field)
        for field in re.split(rb"\n(?![ \t])", head)
        if not re.fullmatch(varying, field.partition(b":")[0])
    ]
    signed = bool(mail.fields("DKIM-Signature")) and dkim_verifies(mail)
    return fields, mail.body, signed, OUTSIDE.encode() in mail.head


def own_trace(mail):
    return [field for field in mail.fields("Received") if "by mx.outside.test" not in field]


@pytest.mark.parametrize("by", ["login", "sendmail"])
@pytest.mark.parametrize("endpoint", ["own", "hosted", "old"])
def test_the_same_mail_arrives_as_without_us(stack, peers, without_us, profile, endpoint, by):
    plain, before = without_us(profile, by)
    post, mail = sample(stack, peers, getattr(peers, endpoint), by)
    assert essence(stack, mail) == essence(plain, before)
    if endpoint == "old":
        assert mail.fields("Return-Path") == [f"<{stack.user}>"]
    else:
        assert (post.envelope["from"], signer_of(post)) == (stack.user, stack.domain)
        assert len(own_trace(mail)) == len(own_trace(before))


def verdicts(stack):
    """What `doctor` says of each way in, and the advice that it adds."""
    findings = [f for f in stack.cli_json("doctor")["findings"] if f["topic"] == "direct"]
    assert len(findings) <= 7
    said, advice = {}, None
    for finding in findings:
        ways, _, verdict = finding["message"].partition(": ")
        said |= dict.fromkeys(re.sub("^ports? ", "", ways).split(", ") if verdict else (), verdict)
        advice = finding["mend"] or advice
    return said, advice


def route_in(verdict):
    return next(route for route in IN_THE_MANUAL.values() if verdict.startswith(route))


def forward(stack, peers, domain=None):
    stack.add_alias(alias := f"{new_tag()}@{stack.domain}", peers.address(domain))
    return stack.send(alias, by="stranger")


def bounce(stack, peers):
    """The stack reports to an author elsewhere that it cannot deliver."""
    return stack.send("zoe@nowhere.test", sender=peers.address(), by="sendmail")


def row_in_the_manual(stack):
    rows = (line.strip("| ").split(" | ") for line in MANUAL.read_text().splitlines())
    name = type(stack).__name__.lower()
    named = (row for row in rows if row[0].lower().replace("-", "").partition(" ")[0] == name)
    return next(row[1:] for row in named if len(row) == 6)


def test_doctor_and_the_manual_say_what_real_mail_does(stack, peers, profile):
    said, advice = verdicts(stack)
    users = str(stack.users_port)
    real = {
        users: peers.route_of_submission(stack),
        "sendmail": peers.route_of_submission(stack, by="sendmail"),
        "bounces": peers.route(bounce(stack, peers)),
    }
    if "465" in said:
        real["465"] = peers.route_of_submission(stack, port=465)
    if stack.has_aliases:
        real["forwards"] = peers.route(forward(stack, peers))
    assert {way: route_in(said[way]) for way in real} == real

    if profile == "mailinabox":  # its Postfix is too old for us, so the manual claims nothing
        return
    *cells, deciding = row_in_the_manual(stack)
    columns = zip((users, "sendmail", "bounces", "forwards"), cells, strict=True)
    documented = {way: IN_THE_MANUAL[cell] for way, cell in columns if cell != "none"}
    assert documented == {way: route for way, route in real.items() if way != "465"}, said[users]
    for setting in re.findall("`(.+?)`", deciding):
        assert setting in said[users] + (advice or "")
    assert ("direct_despite" in deciding) == bool(advice)


@pytest.mark.profiles("mailu")
def test_the_line_that_doctor_prints_brings_refusal_at_send(stack, peers, without_us, profile):
    line = re.search("(?m)^direct_despite.*", verdicts(stack)[1])[0]
    assert stack.configure(outbound=tomllib.loads(line))
    try:
        said, advice = verdicts(stack)
        assert (route_in(said["10025"]), advice) == (DIRECTLY, None)
        wait_for(lambda: peers.route_of_submission(stack) == DIRECTLY, "a refusal at Send")
        _, mail = sample(stack, peers, peers.hosted, "login")
        assert essence(stack, mail) == essence(*without_us(profile, "login"))
        assert mail.fields("Received") == []
    finally:
        stack.configure(outbound={"direct_despite": None})


@pytest.mark.profiles("mailinabox")
def test_an_alias_in_sqlite_stops_direct_delivery_only_for_its_address(stack, peers):
    stack.add_alias(moved := f"{new_tag()}@{stack.domain}", target := peers.address())
    tag = stack.send([moved, other := peers.address()])
    wait_for(lambda: len(peers.receiver.posts_of(tag)) == 2, "both requests")
    direct, queued = peers.receiver.posts_of(tag)
    assert (direct.envelope["to"], queued.envelope["to"]) == ([other], [target])
    assert re.match(rb"Received: by \S+ \(postfix-idmx\) with ESMTPSA ", direct.message)


def test_a_bounce_is_signed_for_myorigin(stack, peers):
    post, _ = peers.arrival(bounce(stack, peers))
    assert (post.envelope["from"], signer_of(post)) == (None, stack.postconf("-xh", "myorigin"))


def test_a_lists_mail_is_signed_by_us(stack, peers):
    """As a list manager sends it on: with its own sender, and the stranger's header."""
    [posted] = stack.wait_for_mail(tag := stack.send(stack.mailboxes[1], by="stranger"))
    message = b"List-Id: <list.test>\n" + posted.raw.replace(b"Delivered-To:", b"X-BeenThere:")
    stack.sendmail(peers.address(), message, f"team-bounces@{stack.domain}")
    post, mail = peers.arrival(tag)
    assert (signer_of(post), mail.fields("From")) == (stack.domain, ["sam@outside.test"])


@pytest.mark.profiles(where=lambda profile: profile.has_srs)
def test_an_srs_forward_is_signed_by_us_from_the_second_message_on(stack, peers):
    domain = peers.new_domain()
    peers.arrival(forward(stack, peers, domain))
    wait_for(lambda: domain in stack.routes(), "the alias's domain to be found")
    post, _ = peers.arrival(forward(stack, peers, domain))
    assert (post.envelope["from"][:5], signer_of(post)) == ("SRS0=", stack.domain)


@pytest.mark.profiles(where=lambda profile: profile.has_aliases)
def test_a_strangers_mail_with_our_sender_is_never_signed(stack, peers):
    stack.add_alias(alias := f"{new_tag()}@{stack.domain}", peers.address())
    try:
        outcome = peers.route(stack.send(alias, by="stranger", sender=stack.user))
    except (smtplib.SMTPResponseException, smtplib.SMTPRecipientsRefused) as error:
        outcome = refusal(error)[0] // 100
    assert outcome in (BY_SMTP, 5)


@pytest.mark.profiles("mailcow")
@pytest.mark.parametrize("override", [False, True])
def test_mailcow_never_sends_an_enforced_senders_mail_in_clear(lab, stack, peers, override):
    clear = lab.host(f"{new_tag()}.test", main={"smtpd_tls_security_level": "none"})
    lab.dns.set(f"_idmx.{clear.domain}", "SVCB", f"1 idmx.{peers.old}.")
    stack.mailboxes.append(sender := f"{new_tag()}@{stack.domain}")
    stack.enforce_tls_out(sender)
    with overriding(stack, override):
        stack.cli("discover", clear.domain)
        stack.send(f"bob@{clear.domain}", sender=sender)
        stack.wait_for_log(f"bob@{clear.domain}", "status=bounced", "TLS is required")
        stack.wait_for_log(f"bob@{clear.domain}", "handed to SMTP")
        assert not clear.mail()
        clear.wait_for_mail(stack.send(f"bob@{clear.domain}"))
        route = peers.route(stack.send(peers.address(), sender=sender))
        assert route == (QUEUED if override else BY_SMTP)


@contextlib.contextmanager
def overriding(stack, override):
    stack.configure(outbound={"override_relayhost": override})
    try:
        yield
    finally:
        stack.configure(outbound={"override_relayhost": None})


@pytest.mark.profiles("mailcow", "iredmail")
def test_a_relayed_sender_keeps_the_relay_and_others_use_idmx(lab, stack, peers):
    relay = lab.host(f"{new_tag()}.test", catch_all=True)
    stack.mailboxes.append(sender := f"relayed@{stack.domain}")
    stack.relay_sender(sender, f"[{relay.hostname}]")
    relay.wait_for_mail(tag := stack.send(peers.address(), sender=sender))
    assert not peers.receiver.posts_of(tag)
    assert peers.route(stack.send(peers.address())) == QUEUED


@pytest.mark.profiles("mailcow")
def test_mailcow_logs_in_at_a_senders_relay(lab, stack, peers):
    relay = lab.stack("yunohost", "relay-for-idmx-domains.test")
    stack.mailboxes.append(sender := f"frank@{stack.domain}")
    stack.relay_sender(sender, f"[{relay.hostname}]:587", f"{relay.user}:{PASSWORD}")
    stack.send(to := peers.address(), sender=sender)
    stack.wait_for_log(to, "status=bounced", f"not owned by user {relay.user}")
    stack.wait_for_log(to, "handed to SMTP")
    relay.stop()
