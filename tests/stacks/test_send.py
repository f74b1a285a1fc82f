"""`send` and `trace` follow a message through each stack's content filters."""

import json

import pytest

from tests.lab import wait_for
from tests.lab.client import Sender


def send(stack, to):
    done = stack.cli("send", "--from", stack.user, "--to", to, "--json", check=False)
    return json.loads(done.stdout)


def test_mail_by_smtp_is_followed_to_the_mx(lab, stack):
    report = send(stack, "zoe@outside.test")
    assert (report["outcome"], report["over_idmx"]) == ("delivered", False), report
    assert report["reason_for_smtp"] == "no SVCB record at _idmx.outside.test"
    [submitted] = [step["text"] for step in report["steps"] if "Submitted" in step["text"]]
    assert lab.outside.wait_for_mail(submitted.partition("<")[2][:16])
    [message] = stack.cli_json("trace", submitted.partition(" as ")[2])["messages"]
    [zoe] = [each for each in message["recipients"] if each["address"] == "zoe@outside.test"]
    assert (zoe["outcome"], zoe["answer"] in report["answer"]) == ("delivered", True)


@pytest.mark.profiles("docker-mailserver", "modoboa")
def test_mail_from_the_bridge_is_one_timeline_through_amavis(lab, stack):
    domain = f"traced-by-{stack.domain}"
    lab.dns.set(domain, "MX", f"10 {lab.outside.hostname}.", publish=False)
    peer, client = Sender(lab, domain), lab.client(f"out.{domain}")
    post = peer.post(stack, [stack.user])
    assert peer.send(stack, post, source=client).results == ["accepted"]

    def outcomes():
        messages = stack.cli_json("trace", post.headers["idempotency-key"])["messages"]
        return [{each["outcome"] for each in message["recipients"]} for message in messages]

    wait_for(lambda: outcomes() == [{"delivered"}])
    printed = stack.cli("trace", f"alice@{domain}").stdout
    assert (printed.count("From "), printed.count("Delivered, relay")) == (1, 1), printed
    assert "dovecot" in printed
