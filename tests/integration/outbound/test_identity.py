"""Each submission is its own message, and stays that one whatever Postfix does with it."""

import contextlib

import pytest

from tests.integration.outbound.helpers import on_hold, one_request
from tests.lab import wait_for
from tests.lab.answers import accept, capabilities, hang_up
from tests.lab.filters import REINJECTION, start_smtp_filter

OWN_RECEIVED = "regexp:{{/^Received:(.*client\\.test|.*userid 0\\))/ IGNORE}}"


@contextlib.contextmanager
def changed(sender, **main):
    before = {name: sender.postconf("-h", name) for name in main}
    sender.postconf(**main)
    sender.reload_postfix()
    yield
    sender.postconf(**before)
    sender.reload_postfix()


@pytest.fixture(scope="module")
def old_message(sender):
    """From a mailbox here. It was once requeued."""
    with changed(sender, smtpd_helo_restrictions="static:HOLD"):
        tag = sender.send("alice@a.test")
    sender.requeue("ALL", "hold")
    [mail] = sender.wait_for_mail(tag)
    assert ["userid" in field for field in mail.fields("Received")] == [True, False]
    return mail.raw[mail.raw.index(b"Received:") :].replace(b"\n", b"\r\n")


@pytest.mark.parametrize("by", ["submit", "sendmail"])
@pytest.mark.parametrize("checks", ["", OWN_RECEIVED], ids=["as usual", "without its own Received"])
def test_an_old_message_that_is_sent_again_is_a_new_one(sender, routed, old_message, by, checks):
    receiver, send = routed(), getattr(sender, by)
    bob, carol = (f"{user}@{receiver.domain}" for user in ("bob", "carol"))
    sender.configure(outbound={"direct": "off"})
    with changed(sender, header_checks=checks):
        for _ in range(2):
            send(bob, old_message)
            sender.drain()
        assert len({post.key for post in receiver.posts}) == 2
        receiver.answers = [hang_up]
        for to in (bob, carol):
            send(to, f"Resent-To: {to}\r\n".encode() + old_message)
            sender.wait_for_deferral(to)
        receiver.answers = [accept]
        sender.drain()
    for post in receiver.posts[2:]:
        assert f"Resent-To: {post.envelope['to'][0]}".encode() in post.message


def test_a_request_in_doubt_outlives_a_new_myhostname(sender, routed, mx, way_out):
    receiver = routed(hang_up)
    tag = sender.send(f"bob@{receiver.domain}")
    sender.wait_for_deferral(f"bob@{receiver.domain}")
    with changed(sender, myhostname="renamed.a.test"):
        tried = len(receiver.posts)
        wait_for(lambda: len(receiver.posts) > tried)
        receiver.answers = [accept]
        sender.drain()
    assert one_request(receiver.posts)
    assert not mx.mail(tag)


def test_a_request_in_doubt_outlives_requeueing_through_a_filter(lab, sender, routed):
    start_smtp_filter(lab)
    sender.postconf("-M", f"127.0.0.1:10025/inet={REINJECTION} -o smtpd_milters=")
    receiver = routed(hang_up)
    with changed(sender, content_filter="smtp:[127.0.0.1]:10024"):
        sender.send(f"bob@{receiver.domain}")
        sender.requeue(on_hold(sender, f"bob@{receiver.domain}"))
        wait_for(lambda: len(sender.log_lines(receiver.domain, "10024", "status=sent")) == 2)
        receiver.answers = [accept]
        sender.drain()
    assert one_request(receiver.posts)


@pytest.mark.parametrize("hidden", ["nothing", "the client"])
def test_requeuing_does_not_bring_a_message_back_from_smtp(lab, sender, routed, mx, hidden):
    main = {"smtp_header_checks": ""}
    if hidden == "the client" and sender.postconf("-dh", "smtpd_hide_client_session"):
        main["smtpd_hide_client_session"] = "yes"
    elif hidden == "the client":  # before Postfix 3.10
        main["smtp_header_checks"] = "regexp:{{/^Received:/ IGNORE}}"
    receiver = routed(capabilities=capabilities({"cache-control": "no-store"}, versions=["v2"]))
    lab.new_address(f"dead.{receiver.domain}")
    lab.dns.set(receiver.domain, "MX", f"10 dead.{receiver.domain}.")
    with changed(sender, **main):
        tag = sender.send(f"bob@{receiver.domain}")
        queue_id = sender.wait_for_deferral(f"bob@{receiver.domain}", "dead.")["queue_id"]
        receiver.capabilities = capabilities()
        lab.dns.set(receiver.domain, "MX", f"10 {mx.hostname}.")
        sender.requeue(queue_id)
        sender.drain()
    assert len(mx.wait_for_mail(tag)) == 1
    assert receiver.posts == []


def test_each_copy_that_a_filter_makes_is_posted_with_its_own_header(sender, routed):
    """Without the Received field of their second pass, the copies look like one message."""
    sendmail = f"/usr/sbin/sendmail -C {sender.config_dir} -G -i -f $sender -- $recipient"
    sender.postconf(
        "-M", f"split/unix=split unix - n n - - pipe flags=O user=nobody argv={sendmail}"
    )
    sender.postconf("-P", "smtp/inet/content_filter=split:")
    receiver = routed(hang_up)
    addresses = [f"{name}@{receiver.domain}" for name in ("bcc", "bob", "carol")]
    checks = "regexp:{{/^Received:.*userid/ IGNORE}}"
    with changed(sender, header_checks=checks, split_destination_recipient_limit=1):
        sender.send(addresses)
        for address in addresses:
            sender.wait_for_deferral(address)
        receiver.answers = [accept]
        sender.tool("postqueue", "-f")
        sender.drain()
        sender.postconf("-PX", "smtp/inet/content_filter")
    named = [{a for a in addresses if a.encode() in bytes(post.body)} for post in receiver.posts]
    assert {tuple(each) for each in named} == {(address,) for address in addresses}
