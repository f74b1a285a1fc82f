"""`setup` alone finds each stack's domains, or proposes one key for all."""

import pytest

from tests.lab import wait_for
from tests.lab.client import Connection, Sender

IN_A_DATABASE = ("mailinabox", "mailcow", "iredmail", "mailu", "modoboa", "ispconfig")


def is_signed(lab, stack, sender):
    receiver = lab.receiver(f"to-{sender.replace('@', '-')}", mx=lab.outside)

    def arrived():
        tag = stack.send(f"bob@{receiver.domain}", sender=sender)
        wait_for(lambda: receiver.posts_of(tag) or lab.outside.mail(tag))
        return receiver.posts_of(tag)

    [post] = wait_for(arrived, "a message to go over IDMX")
    return f'"s1._idmxkey.{sender.partition("@")[2]}"' in post.headers["signature-input"]


def test_setup_finds_the_hosted_domains(stack, profile):
    assert ("*" if profile in IN_A_DATABASE else stack.domain) in stack.proposed
    keys = stack.cli_json("key", "show")["keys"]
    assert [key["published"] for key in keys if key["domain"] == stack.domain] == [True]
    assert "does not sign for" not in stack.cli("doctor", check=False).stdout


@pytest.mark.profiles(*IN_A_DATABASE)
def test_a_new_domain_needs_a_dns_record_and_nothing_else(lab, stack):
    domain = f"added-{stack.domain}"
    stack.add_domain(domain, ["ann"])
    lab.dns.set(f"s1._idmxkey.{domain}", "CNAME", f"s1._idmxkey.{stack.domain}.")
    assert is_signed(lab, stack, f"ann@{domain}")


def test_postfix_decides_which_domains_are_received(lab, stack):
    assert "domains" not in stack.config["inbound"]
    sender = Sender(lab, f"from-{stack.domain}")
    lab.dns.set(sender.domain, "MX", f"10 {lab.outside.hostname}.")
    address = stack.user
    if stack.has_aliases:
        stack.add_domain(domain := f"received-{stack.domain}", ["ann"])
        address = f"ann@{domain}"
    with Connection(lab, stack, source=lab.outside.address) as link:
        foreign = link.send(sender.post(stack, ["zoe@outside.test"]))
        assert foreign.refusal in ((403, "domain_not_served"), (503, "domain_deferred"))
        # Greylisting defers the first try.
        wait_for(lambda: link.send(sender.post(stack, [address])).results == ["accepted"])
