"""Large messages and a stalled domain cost only themselves."""

import resource
import threading
from pathlib import Path

import pytest

from idmx_milter.outbound.delivery.pacing import MAX_IN_FLIGHT
from tests.lab import wait_for
from tests.lab.answers import after, result
from tests.lab.namespace import run

MIB = 1024 * 1024


def submit_large(sender, address, mebibytes):
    """Streams it, so that the test stays small too."""
    block = (b"x" * 1022 + b"\r\n") * 1024
    with sender.smtp() as client:
        client.ehlo()
        client.mail("alice@a.test")
        client.rcpt(address)
        client.docmd("DATA")
        client.send(b"Subject: large\r\n\r\n")
        for _ in range(mebibytes):
            client.send(block)
        assert client.docmd(".")[0] == 250


@pytest.mark.parametrize("mebibytes", [25, 250])
def test_memory_stays_flat(sender, routed, way_out, mebibytes):
    sender.postconf(message_size_limit=0, virtual_mailbox_limit=0, mailbox_size_limit=0)
    sender.reload_postfix()
    sizes = []

    async def count_and_accept(exchange):
        await exchange.complete.wait()
        sizes.append(len(exchange.body))
        exchange.body.clear()
        await exchange.respond(200, {"results": [result(f"bob@{receiver.domain}")]})

    receiver = routed(count_and_accept)
    submit_large(sender, f"bob@{receiver.domain}", 0)
    sender.drain()
    Path(f"/proc/{sender.milter.pid}/clear_refs").write_text("5")  # resets the peak
    before = sender.milter.memory()
    submit_large(sender, f"bob@{receiver.domain}", mebibytes)
    sender.drain(timeout=120)
    assert len(sizes) == 2
    assert abs(sizes[1] - sizes[0] - mebibytes * MIB) < 10
    assert sender.milter.memory("VmHWM") - before < 30 * MIB


def test_a_backlog_for_a_stalled_domain_does_not_stand_before_a_healthy_one(sender, routed):
    """The healthy mail overtakes it. The benchmark measures by how much."""
    resource.prlimit(sender.milter.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    sender.configure(
        outbound={"direct": "off"}, testing={"first_retry": "10m", "request_timeout": "10m"}
    )
    release = threading.Event()
    stalled, healthy = routed(after(release)), routed()
    source = ["smtp-source", "-d", "-s", "4", "-m", "1000", "-f", "alice@a.test"]
    sender.postconf(mynetworks=f"127.0.0.0/8 {sender.address}")
    sender.reload_postfix()
    run(*source, "-t", f"bob@{stalled.domain}", f"{sender.address}:25")
    sender.send(f"bob@{healthy.domain}")
    sender.wait_for_log(f"bob@{healthy.domain}", "status=sent")
    wait_for(lambda: len(stalled.posts) >= MAX_IN_FLIGHT)

    def deferred():
        lines = sender.log_lines(stalled.domain, "requests unanswered")
        return len({line.split(": ")[1] for line in lines})  # queue IDs

    wait_for(lambda: deferred() == 1000 - MAX_IN_FLIGHT, "the backlog to be deferred", timeout=120)
    assert len(stalled.posts) == MAX_IN_FLIGHT
    assert sender.milter.descriptors() < 200
    release.set()
    sender.wait_for_log(f"bob@{stalled.domain}", "status=sent")
    sender.tool("postqueue", "-f")
    sender.drain(timeout=120)
    assert len({post.key for post in stalled.posts}) == len(stalled.posts) == 1000


def test_a_burst_of_fallbacks_waits_for_the_few_processes_that_postfix_has(lab, mx):
    sender = lab.host("few.test", sends=True, main={"default_process_limit": 2})
    receiver = lab.receiver("keyless.test", mx=mx)
    sender.cli("discover", receiver.domain)
    sender.postconf(defer_transports="idmx")
    sender.reload_postfix()
    for _ in range(60):
        sender.send("bob@keyless.test", sender="x@nokey.test")
    wait_for(lambda: [entry["queue_name"] for entry in sender.queue()] == ["deferred"] * 60)
    sender.tool("postqueue", "-f")
    sender.drain()
    assert len(sender.log_lines("handed to SMTP")) == 60
    assert not sender.log_lines("handing over to SMTP failed")
