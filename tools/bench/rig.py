"""The hosts of the benchmark, and one timed and verified run between two of them."""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from idmx_milter.admin.wiring.edits import MESSAGE_SIZE_LIMIT
from idmx_milter.config.load import load_config
from tests.lab import Lab, Mail, wait_for
from tools.bench.clients import SIZE, author, message, patience, submit
from tools.bench.cpu import cpu_seconds, master_pid
from tools.bench.proxy import Proxy

NEAR, FAR, FARTHER, FARTHEST = "near.test", "rtt50.test", "rtt100.test", "rtt150.test"
ROUND_TRIPS = {NEAR: 0, FAR: 0.05, FARTHER: 0.1, FARTHEST: 0.15}
LEGACY = "legacy.test"
CLIENTS = [f"127.0.2.{number}" for number in range(1, 51)]

SMTP, REUSE = "SMTP", "SMTP with reuse"
IDMX, MILTER, TRANSPORT = "IDMX", "the milter", "the transport"
_SENDERS = {
    SMTP: {},
    REUSE: {"main": {"smtp_tls_connection_reuse": "yes"}},
    IDMX: {"sends": True},
    TRANSPORT: {"sends": True, "config": {"outbound": {"direct": "off"}}},
}


@dataclass(frozen=True)
class Sample:
    """One run. The times are seconds from its first connection."""

    count: int
    handed_over: float  # until the sending Postfix had the last message
    delivered: float  # until the last message was in the mailbox
    cpu: Counter  # by process
    by_milter: int = 0


@dataclass(frozen=True)
class Destination:
    """A receiving host, and the proxies through which its domains are reached."""

    host: object
    links: dict[str, Proxy] = field(default_factory=dict)


@dataclass(frozen=True)
class Route:
    """Mail from `sender` to `domain` or below it, which must reach `receiver` by `path`."""

    sender: object
    receiver: Destination
    domain: str
    path: str  # IDMX admits both the milter and the transport


@contextlib.contextmanager
def open_rig(lab_class=Lab, **options):
    with lab_class() as lab:
        try:
            yield Rig(lab, **options)
        except AssertionError:
            for title, text in lab.logs(lines=10):
                print(f"--- {title}\n{text}", file=sys.stderr)
            raise


class Rig:
    """Starts each host when it is first needed. Only the benchmark's own tests give `testing`."""

    def __init__(self, lab, testing=None):
        self.lab = lab
        self.defaults = {"testing": testing}  # None takes out the lab's short schedule
        self.verified = 0
        self.clients = itertools.cycle(CLIENTS)  # so that no run pays for the one before it
        self._senders = {}
        self._settled_at = {}
        lab.dns.negative_ttl = 300
        # On ext4 each host gets block groups of its own, so that the queue files which one has
        # deleted do not slow the others. Other file systems refuse the flag.
        subprocess.run(["chattr", "+T", lab.directory], capture_output=True)

    @contextlib.contextmanager
    def apart(self, lab_class=Lab):
        """A rig in a lab of its own, for a row that changes what all hosts share."""
        with open_rig(lab_class, **self.defaults) as rig:
            yield rig
        self.verified += rig.verified

    @cached_property
    def receiver(self):
        """It takes the domains of ROUND_TRIPS by either protocol, and LEGACY by SMTP alone."""
        receiver = self.new_receiver(NEAR, {domain: [domain] for domain in ROUND_TRIPS})
        self.lab.dns.set(LEGACY, "MX", f"10 {receiver.host.hostname}.")
        return receiver

    def new_receiver(self, name, groups, round_trips=ROUND_TRIPS, **main):
        """The domains of each group share a proxy, with that group's round trip."""
        domains = [domain for group in groups.values() for domain in group]
        names = [f"idmx.{domain}" for domain in domains]
        certificate, key = self.lab.ca.issue(self.lab.directory / f"bridge-{name}", *names)
        inbound = {
            "hostnames": names,
            "domains": domains,
            "certificate": str(certificate),
            "private_key": str(key),
        }
        main["smtpd_client_connection_count_limit"] = 0  # it stands for many hosts
        host = self.lab.host(
            name, receives=True, catch_all=True, main=main, config={"inbound": inbound}
        )
        links = {g: Proxy(self.lab, host.address, t) for g in groups if (t := round_trips[g])}
        for group, members in groups.items():
            for domain in members:
                self._advertise(domain, links.get(group, host).address)
        self.lab.dns.publish()
        return Destination(host, links)

    def _advertise(self, domain, address):
        for name, kind, value in (
            (domain, "MX", f"10 mx.{domain}."),
            (f"_idmx.{domain}", "SVCB", f"1 idmx.{domain}."),
            (f"mx.{domain}", "A", address),
            (f"idmx.{domain}", "A", address),
        ):
            self.lab.dns.set(name, kind, value, ttl=3600, publish=False)

    def new_sender(self, kind):
        options = dict(_SENDERS[kind])
        if options.get("sends"):
            options["config"] = self.defaults | options.get("config", {})
        host = self.lab.host(f"sender{len(self.lab.hosts)}.test", start=False, **options)
        host.postconf(
            mynetworks=f"127.0.0.0/8 {host.address}", message_size_limit=MESSAGE_SIZE_LIMIT
        )
        if kind == REUSE:
            host.postconf("-M", "tlsproxy/unix=tlsproxy unix - - y - 0 tlsproxy")
        host.start()
        return host

    def sender(self, kind):
        if kind not in self._senders:
            self._senders[kind] = self.new_sender(kind)
            if kind == IDMX and "receiver" in vars(self):  # so that the rows share one wait
                for domain in ROUND_TRIPS:
                    self.discover(self._senders[kind], domain)
        return self._senders[kind]

    def discover(self, sender, domain):
        if domain not in sender.routes():
            sender.cli("discover", domain)
            self.note_new_route(sender)

    def note_new_route(self, sender):
        wait = load_config(sender.config_file).outbound.route_settle
        self._settled_at[sender] = time.monotonic() + wait

    def settle(self, route):
        """Waits until the milter trusts the sender's newest route, as on a host in use."""
        time.sleep(max(0, self._settled_at.get(route.sender, 0) - time.monotonic()))

    def route(self, kind, domain, sender=None, receiver=None):
        """A route that has carried mail, so that its domain is known."""
        receiver = receiver or self.receiver
        sender = sender or self.sender(kind)
        if by_idmx := kind in (IDMX, TRANSPORT) and domain != LEGACY:
            self.discover(sender, domain)
        route = Route(sender, receiver, domain, kind if by_idmx else SMTP)
        self.one(route)
        return route

    def one(self, route):
        """Submitted from here, as the start of smtp-source would show in so short a time."""
        to, content, source = f"bob@{route.domain}", message(route.sender), next(self.clients)
        return self.measure(route, 1, lambda: route.sender.submit(to, content, source=source))

    def many(self, route, count, size=SIZE):
        return self.measure(
            route, count, lambda: submit(route.sender, route.domain, count, size), size
        )

    def measure(self, route, count, send, size=SIZE):
        """Times `send`, and the arrival of `count` messages, each of which it then checks."""
        box = route.receiver.host.maildir / "box" / "new"
        before, began = cpu(route), time.time()
        send()
        handed_over = time.time()
        wait_for(
            lambda: len(_names_in(box)) >= count,
            f"{count} messages for {route.domain} by {route.path}",
            patience(count),
        )
        route.receiver.host.drain()
        spent = cpu(route) - before
        files = [box / name for name in _names_in(box)]
        # A file's ctime is when it was linked into new/.
        ended = max((file.stat().st_ctime for file in files), default=handed_over)
        mails = [Mail(file.read_bytes()) for file in files]
        for file in files:  # deleting them would slow the next run on some file systems
            file.rename(box.with_name("cur") / file.name)
        self.check(route, mails, count, size)
        by_milter = sum(path_of(mail) == MILTER for mail in mails)
        return Sample(count, handed_over - began, ended - began, spent, by_milter)

    def check(self, route, mails, count, size=SIZE):
        verify(mails, route, count, size)
        self.verified += count


def _names_in(box):
    return os.listdir(box) if box.exists() else []  # noqa: PTH208 (it is cheaper)


def cpu(route):
    sender, receiver = route.sender, route.receiver.host
    pids = {"sending Postfix": master_pid(sender), "receiving Postfix": master_pid(receiver)}
    daemons = {"milter": sender.milter, "policy": sender.policy, "bridge": receiver.bridge}
    daemons["proxy"] = route.receiver.links.get(route.domain)
    return cpu_seconds(pids | {name: d.pid for name, d in daemons.items() if d and d.running})


def path_of(mail):
    """How a delivered message travelled, by its trace fields."""
    received = mail.fields("Received")
    if mail.by_idmx:
        return MILTER if "(postfix-idmx)" in received[-1] else TRANSPORT
    if len(received) != 2:
        return "a detour"
    return SMTP if " with ESMTPS " in received[0] else "SMTP without TLS"


def verify(mails, route, count, size):
    recipients = {mail.recipient for mail in mails}
    assert len(mails) == len(recipients) == count, (
        f"{count} sent, but {len(mails)} arrived, for {len(recipients)} recipients"
    )
    allowed = (MILTER, TRANSPORT) if route.path == IDMX else (route.path,)
    for mail in mails:
        ours = mail.recipient.endswith((f"@{route.domain}", f".{route.domain}"))
        assert ours, f"a stray message: {mail.head}"
        assert mail.fields("Return-Path") == [f"<{author(route.sender)}>"], mail.head
        assert path_of(mail) in allowed, f"by {path_of(mail)}, not {route.path}: {mail.head}"
        assert len(mail.body) + mail.body.count(b"\n") >= size, f"cut short: {mail.head}"
