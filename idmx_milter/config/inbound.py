"""The [inbound] table. docs/receiving.md explains each setting."""

from urllib.parse import quote, unquote

from idmx_milter.config import values
from idmx_milter.config.model import Inbound, Limits
from idmx_milter.config.table import Table
from idmx_milter.protocol.capabilities import MAX_PIN_AGE, RECOMMENDED_PIN_AGE
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.runtime.listen import Listen

_MIB = 1024 * 1024
_MOST = 1_000_000_000


def read_inbound(table: Table) -> Inbound:
    inbound = Inbound(
        listen=table.get("listen", values.listen, Listen("::", 443)),
        hostnames=table.require("hostnames", values.list_of(values.authority)),
        domains=frozenset(table.require("domains", values.list_of(values.domain))),
        certificate=table.require("certificate", table.path),
        private_key=table.require("private_key", table.path),
        inject=table.get("inject", values.choice("smtpd", "sendmail"), "smtpd"),
        store=table.get("store", _store, None),
        trusted_proxies=table.get("trusted_proxies", values.list_of(values.network), ()),
        abuse_contact=table.get("abuse_contact", _mailto, None),
        pin_max_age=table.get("pin_max_age", _pin_age, RECOMMENDED_PIN_AGE),
        limits=Limits(
            messages_per_minute=table.get("messages_per_minute", values.integer(1, _MOST), 120_000),
            failures_per_minute=table.get("failures_per_minute", values.integer(1, _MOST), 300),
            requests_in_flight=table.get("requests_in_flight", values.integer(4, 100_000), 256),
            spool_size=table.get("spool_mib", values.integer(64, _MOST), 2048) * _MIB,
            body_timeout=table.get("body_timeout", _timeout, 60),
        ),
    )
    table.finish()
    for key, listed in (("hostnames", inbound.hostnames), ("domains", inbound.domains)):
        if not listed:
            raise table.error(key, "needs at least one name")
    return inbound


def _store(value: object) -> str:
    scheme, separator, rest = values.text(value).partition("://")
    if not separator or scheme.lower() not in ("redis", "rediss", "unix"):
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
