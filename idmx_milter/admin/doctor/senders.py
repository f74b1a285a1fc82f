"""Whose mail can go by IDMX at all. An obstacle completes the words "by SMTP, because"."""

from collections.abc import Sequence

from idmx_milter.admin.domains import name_some, signing_domains
from idmx_milter.admin.publication import fault_text, key_faults
from idmx_milter.config.model import Config
from idmx_milter.outbound.keys import Keyring
from idmx_milter.outbound.message.mail import domain_of
from idmx_milter.postfix.border.gaps import find_gaps
from idmx_milter.postfix.routing.hosting import hosted
from idmx_milter.postfix.routing.rulings import Obstacle, Ruling, general_ruling, rule_on
from idmx_milter.postfix.routing.sender_routes import keeps_off_idmx, routes_of
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.wiring_faults import sending_faults
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.runtime.errors import OperatorError

_ANY_DOMAIN = Domain("doctor.invalid")


def routes_fault(config: Config, snapshot: PostfixSnapshot) -> str | None:
    return sending_faults(snapshot, config.outbound.strangers)["routes"]


def ruling_for_all(config: Config, snapshot: PostfixSnapshot) -> Ruling | None:
    """What in Postfix's routing keeps every domain off IDMX, if anything does."""
    if fault := routes_fault(config, snapshot):
        return Ruling(Obstacle.ROUTE, fault)
    override = config.outbound.override_relayhost
    ruling = rule_on([_ANY_DOMAIN], snapshot, override)[_ANY_DOMAIN]
    general = ruling.obstacle in (Obstacle.DOUBT, Obstacle.ROUTE)
    return ruling if general else general_ruling(snapshot, override)


def general_obstacle(config: Config, snapshot: PostfixSnapshot) -> str | None:
    rollout = config.outbound.rollout
    if rollout.mode != "on":
        return f"outbound.mode is {rollout.mode}"
    if not rollout.percent:
        return "outbound.percent is 0"
    if ruling := ruling_for_all(config, snapshot):
        return ruling.reason
    return next((gap.cause for gap in find_gaps(snapshot, config.outbound.strangers)), None)


class Senders:
    """Each domain is judged by an address that has no table entry of its own."""

    def __init__(self, config: Config, snapshot: PostfixSnapshot) -> None:
        self._config, self._snapshot, self._keyring = config, snapshot, Keyring(config)
        domains = signing_domains(config).all
        found = self.obstacles({f"doctor@{domain}": domain for domain in domains})
        self._excluded = {domain: each for domain, each in zip(domains, found, strict=True) if each}
        none_known = None if domains else "no hosted domain is known to publish the key"
        self.obstacle = next(iter(self._excluded.values()), none_known)
        self.usable = [domain for domain in domains if domain not in self._excluded]
        self.example = Mailbox.from_smtp(f"doctor@{self.usable[0]}") if self.usable else None

    def name_excluded(self) -> str:
        return name_some(list(self._excluded))

    def obstacle_to_bounces(self) -> str | None:
        origin = self._snapshot.settings.origin
        if not (domain := domain_of(f"@{origin}")):
            return f"myorigin ({origin}) is no domain"
        obstacle = self.obstacles({"": domain})[0]
        return obstacle and f"they are signed for myorigin, and {obstacle}"

    def obstacle_to_forwards(self) -> str | None:
        """A stranger's mail that an alias sends on is ours to sign once SRS has rewritten it."""
        settings, stranger = self._snapshot.settings, f"doctor@{_ANY_DOMAIN}"
        tables = [
            table
            for kind in ("sender_canonical", "canonical")
            if "envelope_sender" in settings.items(f"{kind}_classes")
            for table in settings.items(f"{kind}_maps")
        ]
        sender = self._snapshot.lookup(tables, [stranger]).get(stranger, stranger)
        if (domain := domain_of(sender)) in (None, _ANY_DOMAIN):
            return "they keep their author's address, which you cannot sign for without SRS"
        assert domain
        return self.obstacles({sender: domain})[0]

    def obstacles(self, senders: dict[str, Domain]) -> list[str | None]:
        """For each sender, given with the domain that signs for it."""
        snapshot, domains = self._snapshot, list(senders.values())
        faults = self._key_faults(domains)
        routes = routes_of(list(senders), snapshot)

        def obstacle(sender: str) -> str | None:
            if keeps_off_idmx(routes[sender], snapshot, self._config.outbound.override_relayhost):
                return f"a sender-dependent table routes it to {routes[sender]}"
            return None

        return [fault or obstacle(sender) for sender, fault in zip(senders, faults, strict=True)]

    def _key_faults(self, domains: Sequence[Domain]) -> list[str | None]:
        tables = self._config.signing
        ours = {*tables.named, *(hosted(self._snapshot, domains) if tables.wildcard else ())}
        keys = {d: tables[d].keys if d in ours else [] for d in domains}
        try:
            faults = key_faults([key for each in keys.values() for key in each], self._keyring)
        except OperatorError as failure:
            return [f"a key cannot be used: {failure}"] * len(domains)

        def fault(domain: Domain) -> str | None:
            found = [fault_text(faults[key]) for key in keys[domain]]
            if not found:
                return f"{domain} has no key"
            return f"{domain} has no usable key: {found[0]}" if all(found) else None

        return list(map(fault, domains))
