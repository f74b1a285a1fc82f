"""Postfix's log and bounces name the recipient's domain, by a link that is there in time."""

import shutil

from tests.lab import answers, wait_for


def test_the_first_message_to_a_domain_is_logged_with_its_name(lab, sender):
    sender.configure(outbound={"direct": "off"})
    lab.receiver("first.test")
    sender.send("bob@First.Test")
    sender.drain()
    [line] = sender.log_lines("to=<bob@First.Test>")
    assert "relay=mx.a.test[idmx/to/first.test]" in line
    assert "status=sent" in line


def test_a_bounce_names_the_domain(sender, routed):
    receiver = routed(answers.each("rejected", "recipient_not_found"))
    [bounce] = sender.wait_for_mail(sender.send(f"bob@{receiver.domain}", by="sendmail"))
    assert f"[idmx/to/{receiver.domain}]".encode() in bounce.raw


def test_a_name_too_long_for_a_socket_address_is_delivered_to(lab, sender):
    receiver = lab.receiver(f"{'x' * 60}.{'y' * 60}.long.test", name="idmx.long.test")
    tag = sender.send(f"bob@{receiver.domain}")
    sender.drain()
    assert receiver.posts_of(tag)
    assert sender.log_lines("y.long.test], ", "status=sent")


def test_mail_queued_without_links_is_delivered_after_a_start(sender, routed):
    """As after an upgrade from numbered lanes."""
    receiver = routed()
    sender.milter.stop()
    shutil.rmtree(sender.queue_dir / "idmx/to")
    tag = sender.send(f"bob@{receiver.domain}")
    sender.wait_for_deferral(f"bob@{receiver.domain}", "No such file")
    sender.milter.start()
    wait_for(lambda: receiver.posts_of(tag))
    sender.drain()
