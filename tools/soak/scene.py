"""The hosts of the soak."""

import dns.resolver

from tools.bench.proxy import Proxy
from tools.bench.resolver import Resolver

SENDER = "sender.test"
STEADY, FLAPPING, REJECTING, LEGACY = (
    "steady.test",
    "flapping.test",
    "rejecting.test",
    "legacy.test",
)
IDMX_DOMAINS = (STEADY, FLAPPING, REJECTING)

FALLBACK_WINDOW = 14  # longer than the 10 s for which all routes outlast the milter
REQUEST_TIMEOUT = 10
SLOW_ANSWER = 6  # for a client that has paused; longer than the milter waits
_ROUND_TRIP = 0.02  # so that a cut finds requests on their way
_TTL = 2  # so that a DNS outage outlasts the caches


def forwarding_alias(recipient):
    return f"{recipient.replace('@', '=')}@{SENDER}"


class Scene:
    """One bridge serves the IDMX domains. FLAPPING is reached through a proxy of its own."""

    def __init__(self, lab, time_scale=1):
        self.lab = lab
        self.resolver = Resolver(lab)
        self.fallback_window = FALLBACK_WINDOW * time_scale
        self.sender = self._sender()
        self.legacy = lab.host(LEGACY, catch_all=True, main={"enable_long_queue_ids": "yes"})
        self.receiver = self._receiver(max(1, round(SLOW_ANSWER * time_scale)))
        self.steady_link = Proxy(lab, self.receiver.address, _ROUND_TRIP)
        self.flapping_link = Proxy(lab, self.receiver.address, _ROUND_TRIP)
        self._publish()
        self.sender.cli("discover", *IDMX_DOMAINS)
        self.daemons = {
            "milter": self.sender.milter,
            "policy": self.sender.policy,
            "bridge": self.receiver.bridge,
        }

    def log_of(self, name):
        """The path of a daemon's output."""
        return (self.receiver if name == "bridge" else self.sender).directory / f"{name}.output"

    def _sender(self):
        testing = {
            "fallback_window": f"{self.fallback_window:g}s",
            "request_timeout": f"{REQUEST_TIMEOUT}s",
        }
        host = self.lab.host(SENDER, sends=True, config={"testing": testing}, start=False)
        host.configure(testing=dict.fromkeys(("milter_grace", "longest_wait", "wait_allowance")))
        aliases = host.table("aliases", f"/^(.+)=(.+)@{SENDER}$/ $1@$2", "regexp")
        host.postconf(virtual_alias_maps=aliases, virtual_alias_domains="")
        host.start()
        return host

    def _receiver(self, slow_answer):
        names = [f"idmx.{domain}" for domain in IDMX_DOMAINS]
        certificate, key = self.lab.ca.issue(self.lab.directory / "bridge", *names)
        inbound = {
            "hostnames": names,
            "domains": list(IDMX_DOMAINS),
            "certificate": str(certificate),
            "private_key": str(key),
        }
        main = {
            "enable_long_queue_ids": "yes",  # never reused, so they tell copies apart
            "virtual_mailbox_domains": " ".join(IDMX_DOMAINS),
            "virtual_mailbox_maps": f"inline:{{@{STEADY}=box/,@{FLAPPING}=box/}}",
            "smtpd_restriction_classes": "moody",
            "moody": f"check_recipient_access randmap:{{DEFER{',DUNNO' * 19}}}",
            "smtpd_recipient_restrictions": f"check_recipient_access inline:{{{FLAPPING}=moody}}"
            f" check_recipient_access regexp:{{{{/^paused/ sleep {slow_answer}}}}}",
        }
        return self.lab.host(STEADY, receives=True, main=main, config={"inbound": inbound})

    def _publish(self):
        zone, selector = self.lab.dns, f"s1._idmxkey.{SENDER}"
        [key] = dns.resolver.Resolver().resolve(selector, "TXT")
        zone.set(selector, "TXT", key.to_text(), ttl=_TTL, publish=False)
        for domain in IDMX_DOMAINS:
            link = self.flapping_link if domain == FLAPPING else self.steady_link
            zone.set(domain, "MX", f"10 {self.receiver.hostname}.", publish=False)
            zone.set(f"_idmx.{domain}", "SVCB", f"1 idmx.{domain}.", ttl=_TTL, publish=False)
            zone.set(f"idmx.{domain}", "A", link.address, ttl=_TTL, publish=False)
        zone.publish()
