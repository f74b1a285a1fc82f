"""A gateway's domains are in relay_domains, and a panel keeps its queue to itself."""

import pytest

from tests.lab import compose, new_tag, wait_for
from tests.lab.client import Sender
from tests.stacks.test_domains import is_signed


@pytest.mark.profiles("proxmox", "ispconfig")
def test_doctor_has_no_warning_of_the_queue_or_the_domains(stack):
    findings = stack.cli_json("doctor")["findings"]
    said = [f for f in findings if f["topic"] in ("queue", "keys", "svcb", "wiring")]
    assert {f["topic"] for f in said if f["level"] == "ok"} == {"queue", "keys", "svcb", "wiring"}
    assert [f for f in said if f["level"] in ("warning", "error")] == []


@pytest.mark.profiles("proxmox")
def test_25_mib_come_back_from_the_filter(lab, stack):
    peer = Sender(lab, "large.test")
    message = compose("sam@large.test", tag := new_tag(), (b"x" * 998 + b"\r\n") * 26_100)

    def is_accepted():
        post = peer.post(stack, [stack.user], "sam@large.test", message)
        return peer.send(stack, post, source=lab.outside.address).results == ["accepted"]

    wait_for(is_accepted, "greylisting to end")
    [mail] = stack.wait_for_mail(tag)
    assert mail.body.count(b"\n") == 26_100
    for path in stack.maildir.glob("*/new/*"):  # later tests read every mailbox again and again
        path.unlink()


@pytest.mark.profiles("proxmox", "ispconfig")
def test_the_undo_restores_limits_and_queue_access(lab, profile):
    stack = lab.stack(profile, f"undone-{profile}.test", start=False)
    stack.install_files()
    stack.write_tables()
    stack.configure(**stack.receiving_config() | stack.sending_config())
    before = stack.postconf("-n"), stack.postconf("-M")
    stack.cli("setup")
    assert "nothing changed" in stack.cli("setup").stdout
    stack.cli("setup", "--undo")
    assert (stack.postconf("-n"), stack.postconf("-M")) == before


@pytest.mark.profiles("proxmox")
def test_setup_receive_alone_starts_the_bridge_and_serves_a_new_customer(lab, profile):
    stack = lab.stack(profile, "gateway.test")
    stack.configure(**stack.sending_config() | {"signing": None})
    stack.operate("key", "new", "*")
    printed = stack.operate("setup", "--receive")
    assert "\n_idmx.gateway.test. IN SVCB 1 mx.gateway.test." in printed
    stack.start_daemons()
    stack.add_domain("customer.test", ["ann"])
    lab.dns.set("s1._idmxkey.customer.test", "CNAME", "s1._idmxkey.gateway.test.")
    assert is_signed(lab, stack, "ann@customer.test")
    assert "\n_idmx.customer.test. IN SVCB 1 mx.gateway.test." in stack.cli("setup").stdout
    stack.stop()
