"""A sending host among any number of IDMX domains, and the way that each message took."""

import contextlib
import itertools

from tests.lab import answers
from tests.lab.mail import Mail
from tests.lab.waiting import wait_for

MILTER, TRANSPORT = "IDMX from the milter", "IDMX from the transport"
SMTP, FALLBACK, RELAY, LOCAL = (
    "SMTP",
    "SMTP after the fallback smtpd",
    "the relay",
    "a mailbox here",
)
BY_SMTP = (SMTP, FALLBACK)  # the latter while a route that has ended lingers


class Peers:
    """Every name below peer.test takes IDMX and SMTP. Those below old.test fall back at once."""

    def __init__(self, lab):
        self.lab = lab
        self.mx = lab.host("plain.test", catch_all=True)
        self.receiver = lab.receiver("peer.test", advertise=False)
        old = lab.receiver(
            "old.test", advertise=False, capabilities=answers.capabilities(versions=["v0"])
        )
        for receiver in (self.receiver, old):
            self.advertise(f"*.{receiver.domain}", receiver.name)
        self._numbers = itertools.count()

    def advertise(self, name, target):
        self.lab.dns.set(name, "MX", f"10 {self.mx.hostname}.", publish=False)
        owner = name if name.startswith("*") else f"_idmx.{name}"
        self.lab.dns.set(owner, "SVCB", f"1 {target}.")

    def new_domain(self, parent="peer.test"):
        return f"d{next(self._numbers)}.{parent}"

    @contextlib.contextmanager
    def answering(self, answer):
        self.receiver.answers = [answer]
        try:
            yield
        finally:
            self.receiver.answers = [answers.accept]

    def copies(self, tag):
        """The way, the recipient and the mail, for each copy that has arrived."""
        for post in self.receiver.posts_of(tag):
            mail = Mail(bytes(post.message).replace(b"\r\n", b"\n"))
            way = MILTER if b"(postfix-idmx)" in mail.head else TRANSPORT
            yield from ((way, recipient, mail) for recipient in post.envelope["to"])
        for mail in self.mx.mail(tag):
            yield FALLBACK if b"from idmx-fallback" in mail.head else SMTP, mail.recipient, mail


class Scene(Peers):
    def __init__(self, lab, **options):
        super().__init__(lab)
        self.host = lab.host("a.test", sends=True, **options)
        self._relay = None

    @property
    def relay(self):
        """The next hop of a smart host, in main.cf's notation."""
        self._relay = self._relay or self.lab.host("relay.test", catch_all=True)
        return f"[{self._relay.address}]"

    def routed_domain(self, parent="peer.test"):
        """A new domain that Postfix already hands to IDMX."""
        domain = self.new_domain(parent)
        wait_for(lambda: self._try(domain) != SMTP, f"a route for {domain}")
        return domain

    def wait_for_route(self, domain, listed=True):
        wait_for(lambda: (domain in self.host.routes()) == listed, f"the route of {domain}")

    def copies(self, tag):
        yield from super().copies(tag)
        for way, host in ((RELAY, self._relay), (LOCAL, self.host)):
            yield from ((way, mail.recipient, mail) for mail in (host.mail(tag) if host else ()))

    def drain(self):
        for host in filter(None, (self.host, self.mx, self._relay)):
            host.drain(timeout=75)  # qmgr keeps a route for 30 s

    def ways(self, tag):
        """Once all queues are empty: each recipient's way. Nobody may have two copies."""
        self.drain()
        copies = [(recipient, way) for way, recipient, _ in self.copies(tag)]
        assert len(copies) == len(dict(copies)), copies
        return dict(copies)

    def way(self, to, **options):
        """Sends one message, which must reach `to` and nobody else."""
        ways = self.ways(self.host.send(to, **options))
        assert list(ways) == [to]
        return ways[to]

    def wait_for_way(self, domain, way):
        """For a change that takes a moment. Each try must arrive once all the same."""
        wait_for(lambda: self._try(domain) == way, f"mail for {domain} to take {way}")

    def _try(self, domain):
        """Always a new address, because Postfix caches the transport of each."""
        return self.way(f"user{next(self._numbers)}@{domain}")

    def only_copy(self, tag):
        self.ways(tag)
        [(_, _, mail)] = self.copies(tag)
        return mail

    @contextlib.contextmanager
    def changed(self, *services, overrides=(), **main):
        """Postfix with other settings: master.cf lines, `postconf -P` overrides and main.cf."""
        host = self.host
        files = [host.config_dir / name for name in ("main.cf", "master.cf")]
        before = [file.read_bytes() for file in files]
        with files[1].open("a") as master:
            master.writelines(f"{service}\n" for service in services)
        if overrides:
            host.postconf("-P", *overrides)
        if main:
            host.postconf(**main)
        host.reload_postfix()
        try:
            yield
        finally:
            if not host.queue_is_empty():
                host.tool("postsuper", "-d", "ALL")
            for file, content in zip(files, before, strict=True):
                (whole := file.with_suffix(".restored")).write_bytes(content)
                whole.replace(file)  # the daemons must never read half of it
            host._age_main_cf()
            host.reload_postfix()

    @contextlib.contextmanager
    def configured(self, **tables):
        """The product with other settings."""
        before = self.host.config
        assert self.host.configure(**tables)
        try:
            yield
        finally:
            self.host.config = before
            assert self.host.configure()
