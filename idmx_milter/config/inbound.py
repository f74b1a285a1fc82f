"""The [inbound] table. docs/configuration.md explains each setting."""

import ipaddress
from pathlib import Path
from urllib.parse import quote, unquote

from idmx_milter.config import values
from idmx_milter.config.model import Inbound, Limits
from idmx_milter.config.table import Table
from idmx_milter.protocol.capabilities import (
    MAX_PIN_AGE,
    MESSAGE_SIZE_FLOOR,
    RECIPIENTS_FLOOR,
    RECOMMENDED_PIN_AGE,
)
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.runtime.listen import Listen

_MIB = 1024 * 1024
_MOST = 1_000_000_000
_MOST_RECIPIENTS = 1000  # Postfix's default smtpd_recipient_limit
_LOOPBACK = ipaddress.ip_network("127.0.0.0/8"), ipaddress.ip_network("::1")
_STORE_SCHEMES = ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel")


def read_inbound(table: Table) -> Inbound:
    tls = table.get("tls", values.boolean, True)

    def pem_file(key: str) -> Path | None:
        if tls:
            return table.require(key, table.path)
        if table.get(key, table.path, None):
            raise table.error(key, "is not used with tls = false; remove it")
        return None

    inbound = Inbound(
        listen=table.get("listen", _listen, Listen("::", 443)),
        tls=tls,
        hostnames=table.require("hostnames", values.list_of(values.authority)),
        domains=table.get("domains", _domains, frozenset[Domain]()),
        certificate=pem_file("certificate"),
        private_key=pem_file("private_key"),
        inject=table.get("inject", values.choice("smtpd", "sendmail"), "smtpd"),
        store=table.get("store", _store, None),
        store_persistence=table.get("store_persistence", values.choice("aof", "replicas"), "aof"),
        trusted_proxies=table.get("trusted_proxies", values.list_of(values.network), ()),
        abuse_contact=table.get("abuse_contact", _mailto, None),
        pin_max_age=table.get("pin_max_age", _pin_age, RECOMMENDED_PIN_AGE),
        trust=frozenset(table.get("trust", values.list_of(values.domain_or_parent), ())),
        block=frozenset(table.get("block", values.list_of(values.domain_or_parent), ())),
        trust_skips=frozenset(table.get("trust_skips", values.list_of(values.text), ())),
        limits=_limits(table),
    )
    table.finish()
    if not inbound.hostnames:
        raise table.error("hostnames", "needs at least one name")
    _check_listener(table, inbound)
    return inbound


def _domains(value: object) -> frozenset[Domain]:
    if not (domains := frozenset(values.list_of(values.domain)(value))):
        raise ValueError("needs at least one name; leave it out for all of Postfix's domains")
    return domains


def _limits(table: Table) -> Limits:
    rate = values.integer(1, _MOST)
    size = values.integer(MESSAGE_SIZE_FLOOR, _MOST * _MIB)
    recipients = values.integer(RECIPIENTS_FLOOR, _MOST_RECIPIENTS)
    return Limits(
        messages_per_minute=table.get("messages_per_minute", rate, 120_000),
        failures_per_minute=table.get("failures_per_minute", rate, 300),
        rejections_per_minute=table.get("rejections_per_minute", rate, 300),
        max_message_size=table.get("max_message_size", size, None),
        max_recipients=table.get("max_recipients", recipients, RECIPIENTS_FLOOR),
        requests_in_flight=table.get("requests_in_flight", values.integer(4, 100_000), 256),
        spool_size=table.get("spool_mib", values.integer(64, _MOST), 2048) * _MIB,
        store_size=table.get("store_mib", values.integer(1, _MOST), 2048) * _MIB,
        body_timeout=table.get("body_timeout", _timeout, 60),
    )


def _listen(value: object) -> Listen | Path:
    if isinstance(value, str) and value.strip().lower().startswith(("unix:", "/")):
        written = values.text(value)
        path = Path(written if written.startswith("/") else written[len("unix:") :].strip())
        if not path.is_absolute():
            raise ValueError('expected a full path, such as "unix:/run/postfix-idmx-bridge/http"')
        return path
    return values.listen(value)


def _check_listener(table: Table, inbound: Inbound) -> None:
    """Mail without TLS must not leave this host."""
    if isinstance(inbound.listen, Path):
        if inbound.tls:
            raise table.error("listen", "a Unix socket is for a proxy, and needs tls = false")
    elif not inbound.tls:
        if not ipaddress.ip_address(inbound.listen.host).is_loopback:
            mend = 'expected loopback, such as "127.0.0.1:8080", or "unix:/PATH"'
            raise table.error("listen", f"with tls = false, {mend}")
        if not any(net.overlaps(own) for net in inbound.trusted_proxies for own in _LOOPBACK):
            mend = 'expected the proxy\'s loopback address, such as ["127.0.0.1"]'
            raise table.error("trusted_proxies", f"with tls = false, {mend}")


def _store(value: object) -> str:
    scheme, separator, rest = values.text(value).partition("://")
    if separator and "cluster" in scheme.lower():
        raise ValueError("Redis Cluster is not supported; use one primary, or Sentinel")
    if not separator or scheme.lower() not in _STORE_SCHEMES:
        raise ValueError('expected a URL such as "redis://host/0"; leave it out for SQLite')
    return f"{scheme.lower()}://{rest}"


def _mailto(value: object) -> str:
    """capabilities §3: one mailto: URI without `?`."""
    address = values.text(value)
    if address.lower().startswith("mailto:"):
        address = address[len("mailto:") :]
    try:
        return "mailto:" + quote(str(Mailbox.from_smtp(unquote(address))), safe="@+")
    except ValueError:
        raise ValueError('expected one address, such as "abuse@example.org"') from None


def _pin_age(value: object) -> int:
    if (seconds := int(values.duration(value))) > MAX_PIN_AGE:
        raise ValueError("IDMX allows a year at most")
    return seconds


def _timeout(value: object) -> float:
    if (seconds := values.duration(value)) < 1:
        raise ValueError("must be a second or longer")
    return seconds
