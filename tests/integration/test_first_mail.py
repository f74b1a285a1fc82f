"""One real Postfix delivers to another over IDMX, with SMTP beside it."""

import smtplib

import pytest

from tests.lab import wait_for
from tests.lab.awkward import AWKWARD
from tests.lab.opendkim import dkim_verifies


@pytest.fixture(scope="module")
def sender(lab):
    return lab.host("a.test", sends=True, receives=True, dkim=True)


@pytest.fixture(scope="module")
def receiver(lab):
    domains = ["b.test", "first-smtp.test", "first-sendmail.test"]
    known = ",".join(f"{user}@{domain}=box/" for user in ("bob", "carol") for domain in domains)
    return lab.host(
        "b.test",
        sends=True,
        receives=True,
        main={
            "virtual_mailbox_domains": " ".join(domains),
            "virtual_mailbox_maps": f"inline:{{{known}}}",
        },
        config={"inbound": {"domains": domains}},
    )


@pytest.fixture(params=["milter", "transport"])
def deliverer(request, sender, receiver):
    sender.configure(outbound={"direct": "auto" if request.param == "milter" else "off"})
    if "b.test" not in sender.routes():
        sender.cli("discover", "b.test")
    yield request.param
    sender.configure(outbound={"direct": "auto"})


def delivered_by(sender, mail):
    [queue_id] = {
        field.split(" id ")[1].split()[0].rstrip(";") for field in mail.fields("Received")[-1:]
    }
    line = sender.wait_for_log(queue_id, "status=sent")
    return "milter" if "postfix-idmx/milter" in line else "transport"


@pytest.mark.parametrize(
    ("domain", "by"), [("first-smtp.test", "submit"), ("first-sendmail.test", "sendmail")]
)
def test_the_first_message_ever_goes_over_idmx(sender, receiver, domain, by):
    tag = sender.send(f"bob@{domain}", by=by, **AWKWARD["8-bit header and long line"])
    [mail] = receiver.wait_for_mail(tag)
    assert mail.by_idmx
    assert dkim_verifies(mail)
    assert mail.body == b"x" * 3000 + b"\n"


def test_awkward_messages_arrive_intact_from_the_milter_and_the_transport(
    sender, receiver, deliverer
):
    tags = {name: sender.send("bob@b.test", **parts) for name, parts in AWKWARD.items()}
    for name, tag in tags.items():
        [mail] = receiver.wait_for_mail(tag)
        assert mail.by_idmx, name
        assert dkim_verifies(mail), name
        sent = AWKWARD[name].get("body", b"Hello.\r\n").replace(b"\r\n", b"\n")
        assert mail.body.rstrip(b"\n") == sent.rstrip(b"\n"), name
        assert delivered_by(sender, mail) == deliverer, name


def test_each_recipient_of_a_mixed_message_gets_one_copy(lab, sender, receiver, deliverer):
    legacy = lab.host(f"legacy-{deliverer}.test")
    scripted = lab.receiver(f"scripted-{deliverer}.test", mx=legacy)
    sender.cli("discover", scripted.domain)
    others = [f"x@{scripted.domain}", f"y@{scripted.domain}"]
    tag = sender.send(
        ["bob@b.test", "carol@b.test", *others, f"bob@{legacy.domain}", "dave@a.test"]
    )
    sender.drain()
    receiver.drain()
    legacy.drain()
    assert sorted(mail.recipient for mail in receiver.mail(tag)) == ["bob@b.test", "carol@b.test"]
    [one_request] = {mail.fields("Received")[1] for mail in receiver.mail(tag)}
    assert " with IDMX id " in one_request
    assert [post.envelope["to"] for post in scripted.posts] == [others]
    assert [mail.by_idmx for mail in legacy.mail(tag) + sender.mail(tag)] == [False, False]


def test_a_lone_unknown_recipient_is_refused_at_send_or_bounced(sender, receiver, deliverer):
    if deliverer == "milter":
        with pytest.raises(smtplib.SMTPDataError) as refusal:
            sender.send("nobody@b.test")
        assert refusal.value.smtp_code == 550
        assert refusal.value.smtp_error.startswith(b"5.1.1 There is no such mailbox")
    else:
        [bounce] = sender.wait_for_mail(sender.send("nobody@b.test"))
        assert [block["Status"] for block in bounce.report] == ["5.1.1"]


def test_an_unknown_recipient_among_others_bounces(sender, receiver, deliverer):
    tag = sender.send(["nobody@b.test", "bob@b.test"])
    [bounce] = sender.wait_for_mail(tag)
    [block] = bounce.report
    assert (block["Final-Recipient"], block["Status"]) == ("rfc822; nobody@b.test", "5.1.1")
    assert [mail.recipient for mail in receiver.wait_for_mail(tag)] == ["bob@b.test"]


def test_mail_waits_in_the_queue_while_the_receiver_is_down(sender, receiver, deliverer):
    receiver.bridge.kill()
    tag = sender.send("bob@b.test")
    held = sender.wait_for_deferral("bob@b.test", "Connection refused")
    assert "idmx.b.test" in held["reason"]
    receiver.bridge.start()
    sender.drain()
    receiver.drain()
    assert [mail.by_idmx for mail in receiver.mail(tag)] == [True]


def test_bounces_travel_over_idmx_too(sender, receiver):
    receiver.cli("discover", "a.test")
    receiver.postconf(virtual_transport="error:5.2.1 out of order")
    receiver.reload_postfix()
    try:
        receiver.sendmail("bob@b.test", b"Subject: bounce-me\r\n\r\n", sender="alice@a.test")
        [bounce] = wait_for(lambda: sender.mail("bounce-me"))
    finally:
        receiver.postconf("-X", "virtual_transport")
        receiver.reload_postfix()
    assert bounce.fields("Return-Path") == ["<>"]
    assert "header.d=b.test" in bounce.fields("Authentication-Results")[0]
