"""What Postfix is set to do now, read again whenever one of its files changes."""

import asyncio
import ipaddress
import operator
import pwd
import socket
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.egress import Egress, addresses_in
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.names import is_our_table
from idmx_milter.postfix.settings.syntax import is_table, members, seconds
from idmx_milter.runtime.stamps import Stamps, stamps_of

DOMAIN_LISTS = (
    "mydestination",
    "virtual_alias_domains",
    "virtual_mailbox_domains",
    "relay_domains",
)
_WATCHED = (
    *DOMAIN_LISTS,
    "transport_maps",
    "smtp_tls_policy_maps",
    "sender_dependent_default_transport_maps",
    "sender_dependent_relayhost_maps",
)
RATE_DELAYS = ("destination_rate_delay", "transport_rate_delay")
_CHECKS = ("header_checks", "smtp_header_checks", "lmtp_header_checks")
# From 3.11 on, Postfix may serve a Berkeley DB table from a file of another type.
_ANY_INDEX = (".db", ".lmdb", ".cdb")
_SUFFIXES = {"hash": _ANY_INDEX, "btree": _ANY_INDEX, "lmdb": (".lmdb",), "cdb": (".cdb",)}


class PostfixSnapshot:
    """Compares by identity, so that what was derived from it can be kept under it."""

    def __init__(self, postfix: Postfix) -> None:
        self.postfix = postfix
        self._files = [postfix.config_dir / name for name in ("main.cf", "master.cf")]
        self._stamps = self._stamp()  # before reading, so that no change can slip between
        self.settings = settings = postfix.settings()
        resolver = settings.seen_by(settings.queue_manager)["rewrite_service_name"]
        copied = names.copied_resolver(resolver, settings["rewrite_service_name"])
        self.resolver = settings.service(copied)
        self.routing = settings.seen_by(self.resolver)  # as it would be without us
        self.queue_routing = settings.seen_by(settings.service(resolver))
        self.has_our_routes = any(map(is_our_table, self.queue_routing.items("transport_maps")))
        self.smtp = settings.seen_by(settings.smtp_service)
        checks = (settings.seen_by(s).items(name) for s in settings.services for name in _CHECKS)
        self._files += _files_of(table for tables in checks for table in tables)
        settled, *tables = max(self._stamps), *self._stamp()[2:]
        # No process of Postfix's notices that a regexp table has changed.
        self.header_checks_are_newer = any(stamp > settled for stamp in tables)
        entries = [e for name in _WATCHED for e in self.routing.items(name) + self.smtp.items(name)]
        self._files += _files_of(entries)
        self._stamps += self._stamp()[len(self._stamps) :]
        self.changed_at = max(self._stamps) / 1e9
        clients = (service for service in settings.services if service.command == "smtp")
        self._egresses = {client.name: Egress(settings.seen_by(client)) for client in clients}
        self._usual_egress = self._egresses.get(self.default_transport) or Egress(self.smtp)
        lists = ("inet_interfaces", "proxy_interfaces")
        self._interfaces = {address for name in lists for address in addresses_in(settings, name)}

    def is_current(self) -> bool:
        return self._stamp() == self._stamps

    def lookup(self, tables: Sequence[str], keys: Iterable[str]) -> dict[str, str]:
        return self.postfix.lookup(tables, keys, self.settings.queue_directory)

    @cached_property
    def postfix_uid(self) -> int:
        return pwd.getpwnam(self.settings["mail_owner"]).pw_uid

    @cached_property
    def default_transport(self) -> str:
        return self.routing["default_transport"].partition(":")[0]

    @cached_property
    def own_transports(self) -> frozenset[str]:
        """Those for our own domains, and for mail that is refused."""
        classes = ("local_transport", "virtual_transport", "relay_transport")
        return frozenset(["error", *(self.routing[name].partition(":")[0] for name in classes)])

    @cached_property
    def local_domains(self) -> frozenset[str]:
        """Our own domains, as far as they are known without a table lookup."""
        return frozenset(item.lower() for name in DOMAIN_LISTS for item in self.routing.items(name))

    @cached_property
    def deferred_transports(self) -> list[str]:
        return self.settings.seen_by(self.settings.queue_manager).items("defer_transports")

    @property
    def source_addresses(self) -> tuple[str, ...]:
        return self.egress().sources

    def egress(self, transport: str = "") -> Egress:
        """The default transport's, unless another SMTP client is named."""
        return self._egresses.get(transport, self._usual_egress)

    def rate_delays(self, transport: str) -> list[int]:
        """The seconds between its deliveries: to one domain, and to any."""
        return [seconds(self._limit(transport, name) or "0", "s") for name in RATE_DELAYS]

    def concurrency(self, transport: str) -> int:
        """Its deliveries at once to one domain; 0 for any number."""
        return int(self._limit(transport, "destination_concurrency_limit") or 0)

    def is_paced_more(self, transport: str, than: str) -> bool:
        return any(map(operator.gt, self.rate_delays(transport), self.rate_delays(than)))

    @cached_property
    def is_paced(self) -> bool:
        return any(self.rate_delays(self.default_transport))

    @cached_property
    def usual_concurrency(self) -> int:
        return self.concurrency(self.default_transport)

    def _limit(self, transport: str, name: str) -> str:
        seen = self.settings.seen_by(self.settings.queue_manager)
        return seen[f"{transport}_{name}"] or seen[f"default_{name}"]

    def is_own_address(self, address: str) -> bool:
        """By Postfix's own idea of this host. Loopback is for `allow_networks` to judge."""
        ip = ipaddress.ip_address(address)
        if ip.is_loopback:
            return False
        if ip in self._interfaces:
            return True
        return self.settings["inet_interfaces"] == "all" and _is_local(address)

    def _stamp(self) -> Stamps:
        return stamps_of(self._files)


class SnapshotWatcher:
    def __init__(self, postfix: Postfix) -> None:
        self.postfix = postfix
        self.snapshot = PostfixSnapshot(postfix)  # the last one read; `current` checks it
        self._lock = asyncio.Lock()

    async def current(self) -> PostfixSnapshot:
        """Raises PostfixError while the configuration cannot be read."""
        if not self.snapshot.is_current():
            async with self._lock:
                if not self.snapshot.is_current():
                    self.snapshot = await asyncio.to_thread(PostfixSnapshot, self.postfix)
        return self.snapshot


def _files_of(entries: Iterable[str]) -> list[Path]:
    """Those that a list of names, files and tables is read from."""
    found = []
    for entry in (entry.lstrip("!") for entry in entries):
        for table in members(entry) if is_table(entry) else [f":{entry}"]:
            kind, _, name = table.partition(":")
            if name.startswith("/"):
                found += [Path(name + suffix) for suffix in _SUFFIXES.get(kind, [""])]
    return list(dict.fromkeys(found))


def _is_local(address: str) -> bool:
    """The kernel picks a local destination as its own source. Nothing is sent."""
    try:
        with socket.socket(
            socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM
        ) as probe:
            probe.connect((address, 9))
            return bool(probe.getsockname()[0] == address)
    except OSError:
        return False
