"""What makes mail for `outbound.require` wait, or takes it past us. See also `receivers`."""

import contextlib
import re
from collections.abc import Iterator

from idmx_milter.admin.doctor.finding import RUN_SETUP, Finding, Subject, condensed, error, warning
from idmx_milter.admin.doctor.senders import Senders
from idmx_milter.admin.domains import own_domains
from idmx_milter.config.model import Config
from idmx_milter.outbound.delivery import schema
from idmx_milter.postfix.direct.hold_reasons import tables_of
from idmx_milter.postfix.direct.table_results import action_of, results_of
from idmx_milter.postfix.routing.address_tables import find_addresses
from idmx_milter.postfix.routing.hosting import hosted, public_domains
from idmx_milter.postfix.routing.required import conflicts
from idmx_milter.postfix.settings.names import is_our_service
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.database import open_read_only

_THIS_HOST = re.compile(r"(?i)(?:inet:)?\[?(?:127\.|(?:ipv6:)?::1\b|localhost\b)|unix:")
_OR_UNLIST = "mend that, or take the domains out of outbound.require"


def required(subject: Subject, snapshot: PostfixSnapshot) -> Iterator[Finding]:
    config = subject.config
    for conflict in conflicts(config.outbound, snapshot):
        yield error(conflict, f"remove that cause, or the domain from the list; then {RUN_SETUP}")
    if config.outbound.rollout.required:
        yield from condensed(_filters(snapshot), "look at each FILTER and content_filter")
        yield from condensed(_senders(config, snapshot), _OR_UNLIST)
        yield from condensed(_waiting(config), "'postfix-idmx status' lists them all")


def _filters(snapshot: PostfixSnapshot) -> Iterator[Finding]:
    """A filter overrides every route. One on this host is taken to hand the mail back."""
    settings = snapshot.settings
    theirs = [service for service in settings.services if not is_our_service(service)]
    entrances = [service for service in theirs if service.command in ("smtpd", "pickup")]
    own_filters = {entrance: settings.seen_by(entrance)["content_filter"] for entrance in entrances}
    has_way_back = any(s.command == "smtpd" and not own for s, own in own_filters.items())
    origins = dict.fromkeys(own_filters.values(), "content_filter")
    for table in dict.fromkeys(t for entrance in entrances for t in tables_of(settings, entrance)):
        for result in sorted(results_of(table, snapshot.postfix) or ()):
            if action_of(result) == "FILTER":
                origins[result[len("FILTER") :].strip()] = table
    for route, origin in origins.items():
        transport, _, next_hop = route.partition(":")
        next_hop = next_hop or settings["default_filter_nexthop"]
        service = settings.service(transport)
        is_client = service in theirs and service.command in ("smtp", "lmtp")
        if not is_client or _THIS_HOST.match(next_hop):
            continue
        named = sanitize(f"the filter {route} ({origin})", 300)
        if next_hop and has_way_back:
            message = f"outbound.require holds only if {named} hands all mail back to this Postfix"
            yield warning(message, "make sure that it does")
        else:
            message = f"outbound.require does not hold for mail that takes {named}"
            yield error(f"{message}: it leaves by SMTP", _OR_UNLIST)


def _senders(config: Config, snapshot: PostfixSnapshot) -> Iterator[Finding]:
    domains = [*config.signing, *own_domains(config, snapshot).domains]
    samples = {f"doctor@{domain}": domain for domain in domains}
    for host in hosted(snapshot, public_domains([snapshot.settings["myhostname"]])):
        samples.pop(f"doctor@{host}", None)
        samples[f"root@{host}"] = host  # cron's
    rewrites = ("sender_canonical_maps", "canonical_maps", "smtp_generic_maps")
    tables = [table for name in rewrites for table in snapshot.smtp.items(name)]
    for sample, rewritten in find_addresses(tables, samples, snapshot).items():
        if not rewritten.lower().endswith(f"@{samples[sample]}"):
            del samples[sample]
    senders = Senders(config, snapshot)
    obstacles = zip(samples.values(), senders.obstacles(samples), strict=True)
    for domain, obstacle in obstacles:
        if obstacle:
            yield error(
                f"mail from {domain} to outbound.require waits, because {obstacle}",
                f"it needs a published key ('postfix-idmx key new {domain}'), and either no"
                " route of its own or outbound.override_relayhost",
            )
    if obstacle := senders.obstacle_to_bounces():
        yield error(f"bounces to outbound.require wait, because {obstacle}", _OR_UNLIST)


def _waiting(config: Config) -> Iterator[Finding]:
    if not (connection := open_read_only(schema.ledger_path(config), schema.MIGRATIONS)):
        return
    with contextlib.closing(connection):
        for delivery in schema.unfinished(connection):
            for name, recipient in delivery.recipients.items() if delivery.required else ():
                if recipient.reported_as is not None and not recipient.final:
                    yield error(
                        f"required mail to {sanitize(name, 320)} waits: {recipient.text}",
                        "it bounces in the end if that cause stays",
                    )
