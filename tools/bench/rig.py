"""The hosts of the benchmark, and one timed and verified run between two of them."""

import os
import subprocess
import time
from dataclasses import dataclass
from functools import cached_property

from idmx_milter.admin.wiring.edits import MESSAGE_SIZE_LIMIT
from tests.lab import Mail, compose, new_tag, wait_for
from tests.lab.namespace import run
from tools.bench.cpu import cpu_seconds, master_pid
from tools.bench.proxy import Proxy

ROUND_TRIP = 0.05
SUBMITTERS = 10
SIZE = 4096
NEAR, FAR, LEGACY = "near.test", "far.test", "legacy.test"

SMTP, REUSE, MILTER, TRANSPORT = "SMTP", "SMTP with reuse", "milter door", "transport door"

# The lab's short schedule is taken out. What stays only spares the wait after a new route.
_DEFAULT_SCHEDULE = {"testing": {"first_retry": None, "fallback_window": None}}
_SENDERS = {
    SMTP: {},
    REUSE: {"main": {"smtp_tls_connection_reuse": "yes"}},
    MILTER: {"sends": True, "config": _DEFAULT_SCHEDULE},
    TRANSPORT: {"sends": True, "config": _DEFAULT_SCHEDULE | {"outbound": {"direct": "off"}}},
}


@dataclass(frozen=True)
class Sample:
    """Both are seconds per message."""

    elapsed: float
    cpu: dict[str, float]  # by process


@dataclass(frozen=True)
class Route:
    """Mail from `sender` to `domain`, which must reach `receiver` by `path`."""

    sender: object
    receiver: object
    domain: str
    path: str


def path_of(mail):
    """How a delivered message travelled, by its trace fields."""
    received = mail.fields("Received")
    if mail.by_idmx:
        return MILTER if "(postfix-idmx)" in received[-1] else TRANSPORT
    if len(received) != 2:
        return "a detour"
    return SMTP if " with ESMTPS " in received[0] else "SMTP without TLS"


class Rig:
    """Starts each host when it is first needed."""

    def __init__(self, lab):
        self.lab = lab
        self.verified = 0
        self._senders = {}
        lab.dns.negative_ttl = 300
        # On ext4 each host gets block groups of its own, so that the queue files which one has
        # deleted do not slow the others. Other file systems refuse the flag.
        subprocess.run(["chattr", "+T", lab.directory], capture_output=True)

    @cached_property
    def receiver(self):
        """It takes NEAR and FAR by either protocol, and LEGACY by SMTP alone."""
        names = [f"idmx.{domain}" for domain in (NEAR, FAR)]
        certificate, key = self.lab.ca.issue(self.lab.directory / "bridge", *names)
        inbound = {
            "hostnames": names,
            "domains": [NEAR, FAR],
            "certificate": str(certificate),
            "private_key": str(key),
        }
        host = self.lab.host(NEAR, receives=True, catch_all=True, config={"inbound": inbound})
        self.proxy = Proxy(self.lab, host.address, ROUND_TRIP)
        dns = self.lab.dns
        for name in (f"mx.{FAR}", f"idmx.{FAR}"):
            dns.set(name, "A", self.proxy.address, publish=False)
        dns.set(FAR, "MX", f"10 mx.{FAR}.", publish=False)
        dns.set(f"_idmx.{FAR}", "SVCB", f"1 idmx.{FAR}.", publish=False)
        dns.set(LEGACY, "MX", f"10 {host.hostname}.")
        return host

    def new_sender(self, kind):
        host = self.lab.host(f"sender{len(self.lab.hosts)}.test", start=False, **_SENDERS[kind])
        host.postconf(
            mynetworks=f"127.0.0.0/8 {host.address}", message_size_limit=MESSAGE_SIZE_LIMIT
        )
        if kind == REUSE:
            host.postconf("-M", "tlsproxy/unix=tlsproxy unix - - y - 0 tlsproxy")
        host.start()
        return host

    def route(self, kind, domain, sender=None, receiver=None):
        """A route that has carried mail, so that its domain is known."""
        receiver = receiver or self.receiver
        if not sender:
            if kind not in self._senders:
                self._senders[kind] = self.new_sender(kind)
            sender = self._senders[kind]
        by_idmx = kind in (MILTER, TRANSPORT) and domain != LEGACY
        if by_idmx and domain not in sender.routes():
            sender.cli("discover", domain)
        route = Route(sender, receiver, domain, kind if by_idmx else SMTP)
        self.one(route)
        return route

    def one(self, route):
        """Submitted from here, as the start of smtp-source would show in so short a time."""
        message = compose(f"alice@{route.sender.domain}", new_tag(), (b"X" * 78 + b"\r\n") * 52)
        return self._measure(
            route, 1, SIZE, lambda: route.sender.submit(f"bob@{route.domain}", message)
        )

    def many(self, route, count, size=SIZE):
        return self._measure(
            route, count, size, lambda: submit(route.sender, route.domain, count, size)
        )

    def cpu(self, sender, receiver):
        pids = {"sending Postfix": master_pid(sender), "receiving Postfix": master_pid(receiver)}
        daemons = {"milter": sender.milter, "policy": sender.policy, "bridge": receiver.bridge}
        daemons["proxy"] = getattr(self, "proxy", None)
        return cpu_seconds(pids | {name: d.pid for name, d in daemons.items() if d and d.running})

    def _measure(self, route, count, size, send):
        """From the first connection until the last message is in the mailbox."""
        box = route.receiver.maildir / "box" / "new"
        before, began = self.cpu(route.sender, route.receiver), time.time()
        send()
        wait_for(
            lambda: box.exists() and len(os.listdir(box)) >= count,  # noqa: PTH208 (it is cheaper)
            f"{count} messages for {route.domain} by {route.path}",
            patience(count),
        )
        route.receiver.drain()
        after = self.cpu(route.sender, route.receiver)
        files = list(box.iterdir())
        ended = max(file.stat().st_ctime for file in files)  # when it was linked into new/
        mails = [Mail(file.read_bytes()) for file in files]
        for file in files:  # deleting them would slow the next run on some file systems
            file.rename(box.with_name("cur") / file.name)
        verify(mails, route, count, size)
        self.verified += count
        return Sample((ended - began) / count, {n: (after[n] - before[n]) / count for n in after})


def patience(count):
    """Seconds after which a run has failed."""
    return 30 + count / 10


def submit(sender, domain, count, size=SIZE):
    """Each message has a connection and a recipient of its own."""
    run(
        *("smtp-source", "-N", "-s", min(SUBMITTERS, count), "-m", count, "-l", size),
        *("-M", "client.test", "-f", f"alice@{sender.domain}", "-t", f"bob@{domain}"),
        sender.address,
        timeout=patience(count),
    )


def verify(mails, route, count, size):
    recipients = {mail.recipient for mail in mails}
    assert len(mails) == len(recipients) == count, (
        f"{count} sent, but {len(mails)} arrived, for {len(recipients)} recipients"
    )
    for mail in mails:
        assert mail.recipient.endswith(f"@{route.domain}"), f"a stray message: {mail.head}"
        assert mail.fields("Return-Path") == [f"<alice@{route.sender.domain}>"], mail.head
        assert path_of(mail) == route.path, f"by {path_of(mail)}, not {route.path}: {mail.head}"
        assert len(mail.body) + mail.body.count(b"\n") >= size, f"cut short: {mail.head}"
