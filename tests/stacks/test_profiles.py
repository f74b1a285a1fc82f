"""Without the product, each profile treats mail as its stack does."""

import smtplib

import pytest

from tests.lab import OUTSIDE, new_tag
from tests.lab.opendkim import dkim_verifies
from tests.lab.stacks.dovecot import PASSWORD
from tests.lab.stacks.stack import GTUBE, refusal

TELLTALES = ("User-Agent", "X-Mailer", "X-Originating-IP")


def refused(stack, to, **options):
    with pytest.raises(smtplib.SMTPException) as caught:
        stack.send(to, **{"by": "stranger"} | options)
    return refusal(caught.value)


def test_a_users_mail_leaves_signed_and_stripped(lab, plain):
    headers = "".join(f"{name}: private\r\n" for name in TELLTALES).encode()
    [mail] = lab.outside.wait_for_mail(plain.send("zoe@outside.test", headers=headers))
    assert not plain.has_dkim or dkim_verifies(mail)
    assert mail.fields("Return-Path") == [f"<{plain.user}>"]
    assert [name for name in TELLTALES if not mail.fields(name)] == list(plain.strips)
    assert (OUTSIDE.encode() not in mail.head) == plain.hides_client
    assert f"[{plain.address}]" in mail.fields("Received")[0]


@pytest.mark.profiles(where=lambda profile: "wrappermode" in profile.MASTER)
def test_port_465_is_for_users_too(lab, plain):
    [mail] = lab.outside.wait_for_mail(plain.send("zoe@outside.test", port=465))
    assert dkim_verifies(mail)


def test_sendmail_mail_leaves(lab, plain, profile):
    [mail] = lab.outside.wait_for_mail(plain.send("zoe@outside.test", by="sendmail"))
    # Mailu has no non_smtpd_milters.
    assert dkim_verifies(mail) == (plain.has_dkim and profile != "mailu")


def test_a_strangers_mail_reaches_the_mailbox(plain):
    tag = plain.send(plain.mailboxes[1], by="stranger")
    assert plain.wait_for_mail(tag) == plain.mailbox(plain.mailboxes[1], tag)


def test_a_stranger_cannot_relay(plain):
    plain.send(plain.mailboxes[1], by="stranger")  # past postscreen's deep tests
    assert "access denied" in refused(plain, "zoe@outside.test", retry=False)[1].lower()


def test_an_unknown_user_is_refused(lab, plain):
    if not plain.knows_users:
        [bounce] = lab.outside.wait_for_mail(plain.send(f"nemo@{plain.domain}", by="stranger"))
        assert bounce.report[0]["Status"] == "5.1.1"
    else:
        code, text = refused(plain, f"nemo@{plain.domain}")
        assert (code, text[:5]) == (550, "5.1.1")


@pytest.mark.profiles(where=lambda profile: profile.has_blocklist)
def test_a_listed_client_is_refused(lab, plain):
    client = lab.client(f"{new_tag()}.outside.test", listed=True)
    code, text = refused(plain, plain.user, client=client)
    assert code >= 500
    assert "blocked using blocklist.test" in text


@pytest.mark.profiles(where=lambda profile: profile.greylists)
def test_a_new_client_must_come_back(lab, plain):
    new = {"client": lab.client(f"{new_tag()}.outside.test"), "sender": "new@outside.test"}
    assert refused(plain, plain.user, retry=False, **new)[0] in (450, 451)
    plain.wait_for_mail(plain.send(plain.user, by="stranger", **new))


@pytest.mark.profiles(where=lambda profile: profile.spam)
def test_spam_is_stopped(plain):
    if plain.spam == "refused":
        assert refused(plain, plain.user, body=GTUBE) == (554, "5.7.1 Gtube pattern")
    else:
        tag = plain.send(plain.user, GTUBE, by="stranger")
        plain.wait_for_log("discarded", "spam")
        plain.drain()
        assert not plain.mail(tag)


@pytest.mark.profiles(where=lambda profile: profile.has_aliases)
def test_an_alias_delivers_and_forwards(lab, plain):
    plain.add_alias(f"team@{plain.domain}", plain.user, "zoe@outside.test")
    tag = plain.send(f"team@{plain.domain}", by="stranger")
    assert plain.wait_for_mail(tag) == plain.mailbox(plain.user, tag)
    [forwarded] = lab.outside.wait_for_mail(tag)
    [sender] = forwarded.fields("Return-Path")
    if plain.has_srs:
        assert sender.startswith("<SRS0=")
        assert sender.endswith(f"=outside.test=sam@{plain.domain}>")
        bounce = plain.send(sender.strip("<>"), sender="", by="stranger")
        assert lab.outside.wait_for_mail(bounce)[0].recipient == "sam@outside.test"
    else:
        assert sender == "<sam@outside.test>"


@pytest.mark.profiles(where=lambda profile: profile.has_aliases)
def test_a_second_domain_sends_and_receives(lab, plain):
    domain = f"second-{plain.domain}"
    plain.add_domain(domain, users=["erin"])
    [mail] = lab.outside.wait_for_mail(plain.send("zoe@outside.test", sender=f"erin@{domain}"))
    assert dkim_verifies(mail)
    assert f"d={domain};" in mail.fields("DKIM-Signature")[0].replace(" ", "")
    tag = plain.send(f"erin@{domain}", by="stranger")
    assert plain.wait_for_mail(tag) == plain.mailbox(f"erin@{domain}", tag)


@pytest.mark.profiles("mailcow")
def test_mailcow_refuses_plaintext_for_a_tls_only_mailbox(plain):
    plain.enforce_tls_in(mailbox := f"carol@{plain.domain}")
    assert refused(plain, mailbox, tls=False) == (550, "5.7.1 Session encryption is required")
    plain.wait_for_mail(plain.send(mailbox, by="stranger"))
    plain.wait_for_mail(plain.send(plain.user, by="stranger", tls=False))


@pytest.mark.profiles("mailcow")
def test_mailcow_bounces_rather_than_send_an_enforced_senders_mail_in_clear(lab, plain):
    clear = lab.host("no-tls.test", main={"smtpd_tls_security_level": "none"})
    plain.enforce_tls_out(sender := f"carol@{plain.domain}")
    [bounce] = plain.wait_for_mail(plain.send("bob@no-tls.test", sender=sender))
    assert "TLS is required" in bounce.report[0]["Diagnostic-Code"]
    clear.wait_for_mail(plain.send("bob@no-tls.test"))


@pytest.mark.profiles("mailcow", "iredmail")
def test_one_sender_can_have_a_relay(lab, plain):
    relay = lab.host(f"relay-of-{plain.domain}", catch_all=True)
    plain.relay_sender(sender := f"dave@{plain.domain}", f"[{relay.hostname}]")
    relay.wait_for_mail(plain.send("zoe@outside.test", sender=sender))
    lab.outside.wait_for_mail(plain.send("zoe@outside.test"))


@pytest.mark.profiles("mailcow")
def test_mailcow_logs_in_at_a_senders_relay(lab, plain):
    relay = lab.stack("yunohost", "relay-with-login.test")
    plain.add_mailbox(sender := f"frank@{plain.domain}")
    plain.relay_sender(sender, f"[{relay.hostname}]:587", f"{relay.user}:{PASSWORD}")
    [bounce] = plain.wait_for_mail(plain.send("zoe@outside.test", sender=sender))
    assert f"not owned by user {relay.user}" in bounce.report[0]["Diagnostic-Code"]


@pytest.mark.profiles("mailcow")
@pytest.mark.parametrize("by_mx", [False, True])
def test_mailcow_routes_by_domain_or_by_mx(lab, plain, by_mx):
    routed = lab.host(f"{new_tag()}.test")
    key = routed.hostname if by_mx else routed.domain
    plain.route(key, f"[{lab.outside.hostname}]", by_mx)
    lab.outside.wait_for_mail(plain.send(f"bob@{routed.domain}"))


@pytest.mark.profiles("mailcow", "mailu")
def test_a_tls_policy_applies(lab, plain):
    peer = lab.host(f"{new_tag()}.test")
    plain.set_tls_policy(peer.domain, "secure match=another.test")
    plain.send(f"bob@{peer.domain}")
    plain.wait_for_log(f"bob@{peer.domain}", "status=deferred", "certificate not verified")
    plain.tool("postsuper", "-d", "ALL")


@pytest.mark.profiles("mailu")
def test_mailu_relays_the_domains_that_it_routes(lab, plain):
    plain.add_relayed_domain("behind-mailu.test", f"smtp:[{lab.outside.hostname}]")
    lab.outside.wait_for_mail(plain.send("bob@behind-mailu.test", by="stranger"))


@pytest.mark.profiles("iredmail")
def test_iredmail_copies_a_senders_mail(plain):
    plain.copy_sender(sender := f"carol@{plain.domain}", archive := f"archive@{plain.domain}")
    tag = plain.send("zoe@outside.test", sender=sender)
    assert plain.wait_for_mail(tag) == plain.mailbox(archive, tag)


@pytest.mark.profiles("iredmail")
@pytest.mark.parametrize("helo", ["bigmail.test", "host-198-51-100-7.outside.test"])
def test_iredmail_judges_the_helo_name(plain, helo):
    code, text = refused(plain, plain.user, helo=helo)
    assert code == 554
    assert "Helo command rejected" in text


@pytest.mark.profiles("chatmail")
def test_chatmail_delivers_without_trace_fields(lab, plain):
    [mail] = plain.wait_for_mail(plain.send(plain.user, by="stranger"))
    assert lab.outside.address.encode() not in mail.head
