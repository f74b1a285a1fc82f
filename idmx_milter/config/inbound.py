"""Reads the [inbound] table."""

from idmx_milter.config import values
from idmx_milter.config.model import Inbound, Listen
from idmx_milter.config.table import Table


def read_inbound(table: Table) -> Inbound:
    inbound = Inbound(
        listen=table.get("listen", values.listen, Listen("::", 443)),
        hostnames=table.require("hostnames", values.list_of(values.authority)),
        domains=frozenset(table.require("domains", values.list_of(values.domain))),
        certificate=table.require("certificate", table.path),
        private_key=table.require("private_key", table.path),
        inject=table.get("inject", values.choice("smtpd", "sendmail"), "smtpd"),
        store=table.get("store", _store, None),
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
