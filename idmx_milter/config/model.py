"""The settings, validated and typed. docs/configuration.md explains each."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path
from typing import Literal

from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.key_id import KeyId
from idmx_milter.protocol.schedule import Schedule
from idmx_milter.runtime.listen import Listen

Network = IPv4Network | IPv6Network
Persistence = Literal["aof", "replicas"]
Mode = Literal["off", "observe", "on"]

WILDCARD = Domain("*")  # the name of the table that signs for every hosted domain


@dataclass(frozen=True)
class KeyFile:
    key_id: KeyId
    path: Path


@dataclass(frozen=True)
class Signing:
    current: KeyFile
    previous: KeyFile | None  # signs until DNS shows the current key

    @property
    def keys(self) -> list[KeyFile]:
        return [self.current, self.previous] if self.previous else [self.current]

    def for_domain(self, domain: Domain) -> "Signing":
        """The same keys, published under another domain. Raises ValueError if that is too long."""
        current, *previous = (KeyFile(KeyId(k.key_id.selector, domain), k.path) for k in self.keys)
        return Signing(current, previous[0] if previous else None)


@dataclass(frozen=True)
class SigningTables(Mapping[Domain, Signing]):
    """Iterating gives the named domains. With a wildcard, any domain is `in` it: it may be ours.

    Whether Postfix hosts such a domain is for `Signers` to ask.
    """

    named: Mapping[Domain, Signing]
    wildcard: Signing | None = None

    def __getitem__(self, domain: Domain) -> Signing:
        if self.wildcard and domain not in self.named:
            try:
                return self.wildcard.for_domain(domain)
            except ValueError:
                raise KeyError(domain) from None
        return self.named[domain]

    def __contains__(self, domain: object) -> bool:
        return domain in self.named or (self.wildcard is not None and isinstance(domain, str))

    def __iter__(self) -> Iterator[Domain]:
        return iter(self.named)

    def __len__(self) -> int:
        return len(self.named)

    def __bool__(self) -> bool:
        return bool(self.named or self.wildcard)

    @property
    def tables(self) -> list[Signing]:
        """As the file has them, with the wildcard."""
        return [*self.named.values(), *filter(None, [self.wildcard])]

    @property
    def key_files(self) -> list[KeyFile]:
        return [key for signing in self.tables for key in signing.keys]


@dataclass(frozen=True)
class Rollout:
    mode: Mode
    only: frozenset[Domain]
    never: frozenset[Domain]
    percent: int
    required: frozenset[Domain] = frozenset()  # they never get SMTP from us

    @property
    def named(self) -> frozenset[Domain]:
        return self.only | self.required

    def exclusion(self, domain: Domain) -> str | None:
        """Why the domain is outside the rollout, if it is. `observe` excludes nothing."""
        if self.mode == "off":
            return "outbound.mode is off"
        if domain in self.never:
            return "outbound.never names it"
        if domain in self.required:
            return None
        if self.only and domain not in self.only:
            return "outbound.only does not name it"
        if self.percent < 100 and _percentile(domain) >= self.percent:
            return f"it is outside the {self.percent} % of outbound.percent"
        return None

    def sends(self, domain: Domain) -> bool:
        return self.mode == "on" and self.exclusion(domain) is None


def _percentile(domain: Domain) -> int:
    """Stable, so raising `percent` only ever adds domains."""
    return int.from_bytes(hashlib.sha256(domain.encode()).digest()[:8]) % 100


@dataclass(frozen=True)
class Outbound:
    rollout: Rollout
    direct: bool
    direct_despite: frozenset[str]  # milters, tables and policy services, as Postfix names them
    despite_tls_policy: frozenset[Domain]
    override_relayhost: bool
    strangers: tuple[Network, ...]  # in mynetworks, but passing outside mail on
    allow_networks: tuple[Network, ...]
    ca_file: Path | None
    schedule: Schedule
    route_settle: float
    request_timeout: float
    longest_wait: float  # seconds for which the milter may keep one message waiting
    milter_grace: float  # seconds for which routes outlast the milter, so that it can restart
    wait_allowance: float  # seconds for which the milter may keep one client waiting


@dataclass(frozen=True)
class Limits:
    messages_per_minute: int  # from one signing domain
    failures_per_minute: int  # requests from one address that fail verification
    rejections_per_minute: int  # rejected recipients, for one signing domain or address
    max_message_size: int | None  # bytes; None for all that Postfix and the spool allow
    max_recipients: int
    requests_in_flight: int
    spool_size: int  # bytes
    store_size: int  # bytes
    body_timeout: float


@dataclass(frozen=True)
class Inbound:
    listen: Listen | Path
    tls: bool
    hostnames: tuple[str, ...]  # authorities, with the port unless that is 443
    domains: frozenset[Domain]  # if empty, Postfix decides
    certificate: Path | None  # None without TLS
    private_key: Path | None
    inject: Literal["smtpd", "sendmail"]
    store: str | None
    store_persistence: Persistence
    trusted_proxies: tuple[Network, ...]
    abuse_contact: str | None
    pin_max_age: int
    # Signing domains. One with a leading dot stands for its subdomains.
    trust: frozenset[str]
    block: frozenset[str]
    trust_skips: frozenset[str]  # policy services, as Postfix names them
    limits: Limits

    def trusts(self, peer: IPv4Address | IPv6Address) -> bool:
        return any(peer in network for network in self.trusted_proxies)


@dataclass(frozen=True)
class Config:
    path: Path
    state_dir: Path
    postfix_dir: Path
    signing: SigningTables
    outbound: Outbound
    inbound: Inbound | None
    metrics: Listen | None
    testing: bool

    @cached_property
    def outbound_dir(self) -> Path:
        return self.state_dir / "outbound"

    @property
    def inbound_dir(self) -> Path:
        return self.state_dir / "inbound"
