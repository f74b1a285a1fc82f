"""What both injectors must do, against real Postfix and OpenDKIM."""

import dkim
import pytest
from cryptography.hazmat.primitives import serialization

from tests.lab import compose, new_tag, opendkim
from tests.lab.client import Connection, multipart

ACCEPTED, UNKNOWN = "accepted", "rejected recipient_not_found"
REFUSED = "rejected policy_rejected"


@pytest.fixture(scope="module", params=["smtpd", "sendmail"])
def host(lab, request):
    domain = f"{request.param}.test"
    config = {"inbound": {"inject": request.param}}
    host = lab.host(domain, receives=True, dkim=True, config=config, start=False)
    if request.param == "sendmail":
        host.postconf(non_smtpd_milters="")
    verdicts = "full@ 552 5.2.2 over quota\nlater@ 450 4.2.0 greylisted\nbarred@ REJECT 100% no"
    unusual = ",".join(f"{{{name}@{domain}=box/}}" for name in ("jörg", '"a b,c"', "-bp"))
    host.postconf(
        smtpd_recipient_restrictions=f"check_recipient_access {host.table('access', verdicts)}",
        virtual_mailbox_maps=f"{host.postconf('-h', 'virtual_mailbox_maps')} inline:{{{unusual}}}",
        smtpd_data_restrictions="reject_unauth_pipelining",
        smtpd_helo_required="yes",
        allow_min_user="yes",
    )
    host.start()
    return host


def delivered(host, tag):
    host.drain()
    return host.mail(tag)


def test_mail_arrives_with_trace_headers(host, sender):
    post = sender.post(host)
    assert sender.send(host, post).results == [ACCEPTED]
    [mail] = delivered(host, post.tag)
    key = post.headers["idempotency-key"]
    assert mail.fields("Return-Path") == ["<alice@a.test>"]
    client = "[203.0.113.99]" if host.domain == "sendmail.test" else "address=203.0.113.99"
    assert mail.fields("Received")[1].startswith(
        f"from a.test ({client}) by {host.idmx_host} with IDMX id {key}; "
    )
    assert mail.fields("Authentication-Results") == [
        f"{host.idmx_host}; idmx=pass header.d=a.test header.s=s1"
    ]


def test_each_recipient_gets_the_verdict_of_postfix_and_nothing_bounces(host, sender):
    results, tag = sender.deliver(host, ["nobody", "bob", "full", "later", "barred", "carol"])
    assert results == [
        *(UNKNOWN, ACCEPTED, "deferred mailbox_full"),
        *("deferred temporary_failure", REFUSED, ACCEPTED),
    ]
    assert sorted(mail.recipient.split("@")[0] for mail in delivered(host, tag)) == ["bob", "carol"]
    assert not host.log_lines("status=bounced")


def test_many_unknown_recipients_do_not_end_the_session(host, sender):
    results, tag = sender.deliver(host, [f"nobody{number}" for number in range(99)] + ["bob"])
    assert results == [UNKNOWN] * 99 + [ACCEPTED]
    assert len(delivered(host, tag)) == 1


def test_no_address_is_relayed(host, sender):
    routes = ["bob%far.test", "far.test!bob", f'"bob@far.test"@{host.domain}']
    results, tag = sender.deliver(host, routes)
    assert results == [REFUSED] * 3
    assert sender.deliver(host, [*routes, "bob"])[0] == [REFUSED] * 3 + [ACCEPTED]
    assert not delivered(host, tag)
    assert not host.log_lines("postfix/smtp[")


@pytest.mark.parametrize("name", ["-bp", '"a b,c"', "jörg"])
def test_an_unusual_address_stays_one_address(host, sender, name):
    results, tag = sender.deliver(host, [name], sender=name)
    assert results == [ACCEPTED]
    [mail] = delivered(host, tag)
    assert mail.recipient == f"{name}@{host.domain}"
    assert mail.fields("Return-Path") == [f"<{name}@a.test>"]


def test_a_bounce_keeps_its_null_sender(host, sender):
    _, tag = sender.deliver(host, sender=None)
    assert delivered(host, tag)[0].fields("Return-Path") == ["<>"]


def test_outside_mail_in_our_name_is_not_signed(host, sender):
    assert delivered(host, host.send(f"bob@{host.domain}"))[0].fields("DKIM-Signature")
    for source in ("203.0.113.99", "127.0.0.1"):
        post = sender.post(host, message=compose(f"boss@{host.domain}", "<TAG>"))
        assert sender.send(host, post, source=source).results == [ACCEPTED]
        assert not delivered(host, post.tag)[0].fields("DKIM-Signature")


def test_only_forged_results_are_removed(host, sender):
    fields = (
        f"AUTHENTICATION-results: {host.idmx_host.upper()}; idmx=pass header.d=bank.test\r\n"
        "Authentication-Results: other.test; spf=pass\r\n"
        f"Authentication-Results:\r\n\t(folded) {host.hostname};\r\n dkim=pass d=bank.test\r\n"
    )
    _, tag = sender.deliver(host, fields=fields.encode())
    [mail] = delivered(host, tag)
    assert mail.fields("Authentication-Results")[1:] == ["other.test; spf=pass"]
    assert b"bank.test" not in mail.raw


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        (b"Organization: \xa6\r\n", b"\xff\r\n"),
        (b"", b"".join(b"x" * size + b"\r\n" for size in (998, 1001, 1_000_000))),
        (b"", b"a\0b\r\n"),
        (b"", b""),
        (b"", b"no final line end"),
        (b"", b".\r\n..\r\n.leading\r\n"),
    ],
    ids=["8-bit", "long lines", "NUL", "empty", "unterminated", "dots"],
)
def test_the_senders_dkim_signature_survives(host, sender, fields, text):
    tag = new_tag()
    message = compose("alice@a.test", tag, text, fields)
    key = opendkim._key().private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    covered = [b"from", b"subject", b"organization"]
    signature = dkim.sign(message, b"dkim", b"a.test", key, include_headers=covered)
    assert sender.deliver(host, message=signature + message)[0] == [ACCEPTED]
    [mail] = delivered(host, tag)
    assert opendkim.dkim_verifies(mail)


@pytest.mark.parametrize("end", [b"\n.\n", b"\r.\r", b"\r\n.\r\n", b"\n.\r\n"])
def test_nothing_in_a_message_ends_it(host, sender, end):
    smuggled = b"MAIL FROM:<x@a.test>\r\nRCPT TO:<carol@%s>\r\nDATA\r\n" % host.domain.encode()
    results, tag = sender.deliver(host, text=b"one" + end + smuggled + b"\r\n<TAG>\r\n.\r\ntwo\r\n")
    assert results == [ACCEPTED]
    [mail] = delivered(host, tag)
    assert mail.body.startswith(b"one") and mail.body.endswith(b"\n.\ntwo\n")


def test_the_largest_advertised_message_is_delivered(host, sender, lab):
    with Connection(lab, host) as link:
        size = link.request("GET", "/v1/capabilities").json["max_message_size"]
    assert size >= 25 * 2**20
    tag, envelope = new_tag(), {"from": "alice@a.test", "to": [f"bob@{host.domain}"]}
    lines, rest = divmod(size - len(multipart(envelope, compose("alice@a.test", tag, b"\r\n"))), 78)
    text = (b"x" * 76 + b"\r\n") * lines + b"y" * rest + b"\r\n"
    post = sender.sign(host, multipart(envelope, compose("alice@a.test", tag, text)))
    assert len(post.body) == size
    assert sender.send(host, post).results == [ACCEPTED]
    [mail] = delivered(host, tag)
    assert mail.body == text.replace(b"\r\n", b"\n")


def test_nothing_is_accepted_while_postfix_is_down(host, sender):
    assert sender.deliver(host)[0] == [ACCEPTED]
    host.drain()
    host.stop_postfix()
    post = sender.post(host)
    for _ in range(2):
        response = sender.send(host, post)
        assert response.refusal == (503, "postfix_unavailable")
        assert response.headers["retry-after"]
        host.bridge.stop()
        host.bridge.start()
    host.start_postfix()
    assert sender.send(host, post).results == [ACCEPTED]
    assert len(delivered(host, post.tag)) == 1
