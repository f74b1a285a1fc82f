"""Whether Postfix's files have it mark all mail whose sender of ours a stranger chose."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from idmx_milter.postfix.border import rule
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.syntax import split_list, table_type, unbrace
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.domain import Domain, spellings
from idmx_milter.protocol.text import sanitize

RUN_SETUP = "run 'postfix-idmx setup'"


@dataclass(frozen=True)
class Gap:
    cause: str
    remedy: str = RUN_SETUP


def find_gaps(snapshot: PostfixSnapshot, strangers: Collection[object]) -> list[Gap]:
    """Blocks, and raises PostfixError if a table cannot be asked."""
    return Border(snapshot).gaps


class Border:
    """Building one blocks, and raises PostfixError if a table cannot be asked."""

    def __init__(self, snapshot: PostfixSnapshot) -> None:
        self.snapshot = snapshot
        self._settings = settings = snapshot.settings
        self.gaps = [*_unguarded(settings), *_lost_marks(snapshot)]
        inline, *self._tables = settings.items(rule.DOMAINS) or [""]
        # Mail that came in under other terms may lack a mark that it would get now.
        self.terms = " ".join([inline, *self._tables])
        entries = split_list(unbrace(inline.removeprefix("inline:")))
        self._listed = {unbrace(entry).partition("=")[0].strip().lower() for entry in entries}
        self._masquerades = any(
            settings.seen_by(s)["masquerade_domains"] for s in settings.services
        )
        self.has_filter = bool(rule.filters(settings))
        self.changes_senders = self._masquerades or bool(
            settings.items(rule.REWRITES) or rule.rewriting_tables(settings)
        )

    def names(self, domain: Domain) -> bool:
        """Whether main.cf itself has it. A table can gain or lose a domain unseen."""
        return domain in self._listed

    def covered(self, domains: Collection[Domain]) -> set[Domain]:
        """Those for which a stranger's mail is marked. Blocks."""
        # Only masquerading turns a subdomain into the domain.
        keys = {
            domain: {
                *(rule.keys_for([domain], self._settings) if self._masquerades else ()),
                *spellings(domain),
            }
            for domain in domains
        }
        unlisted = set().union(*keys.values()) - self._listed
        if unlisted:
            unlisted -= self.snapshot.lookup(self._tables, unlisted).keys()
        return {domain for domain in domains if not keys[domain] & unlisted}


def _unguarded(settings: Settings) -> Iterator[Gap]:
    rewriting = rule.rewriting_tables(settings)
    for service in rule.entrances(settings):
        smtpd, where = settings.seen_by(service), f"{rule.LIST} of {service.key}"
        if rule.walk(smtpd.items(rule.LIST), smtpd).refused:
            continue
        obstacle = rule.obstacle(smtpd)
        if obstacle in ("", "permit") or not smtpd[rule.RULE]:
            yield Gap(f"{where} lacks ${rule.RULE}")
        elif obstacle:
            yield Gap(
                sanitize(
                    f"in {where}, {obstacle} may accept a stranger's mail before it is marked"
                ),
                f"start that list with {', '.join(rule.TRUSTED)}, or move the check to"
                f" smtpd_end_of_data_restrictions; then {RUN_SETUP}",
            )
        elif smtpd[rule.DOMAINS] != settings[rule.DOMAINS]:
            yield Gap(
                f"{service.key} in master.cf overrides {rule.DOMAINS}", "remove that -o option"
            )
        elif service.name.startswith(names.INBOUND_SMTPD) and smtpd["mynetworks"]:
            yield Gap(f"{service.key} lacks '-o mynetworks=', so outside mail could pass for yours")
        elif table := next((t for t in rewriting if not _asks(smtpd, t)), None):
            yield Gap(sanitize(f"{service.key} does not mark the senders that {table} rewrites"))


def _asks(smtpd: Settings, table: str) -> bool:
    return table in smtpd.items(rule.REWRITES) and (
        table_type(table) in rule.PATTERN_TYPES or table in smtpd.items(rule.PARTIAL_REWRITES)
    )


def _lost_marks(snapshot: PostfixSnapshot) -> Iterator[Gap]:
    settings = snapshot.settings
    carriers = {names.TRANSPORT, *(name.partition(":")[0] for name in rule.filters(settings))}
    checks: dict[tuple[str, ...], str] = {}
    for service in settings.services:
        seen = settings.seen_by(service)
        if service.command == "cleanup" and service.name != names.FALLBACK_CLEANUP:
            checks.setdefault(tuple(seen.items("header_checks")), "header_checks")
            if rule.MARK_NAME.lower() in split_list(seen["message_drop_headers"].lower()):
                yield Gap(
                    f"message_drop_headers names {rule.MARK_NAME}", "take it out of that list"
                )
        elif service.command in ("smtp", "lmtp") and service.name in carriers:
            tables = seen.items(f"{service.command}_header_checks")
            checks.setdefault(tuple(tables), "smtp_header_checks")
    for listed, parameter in checks.items():
        answer = snapshot.lookup(listed, [rule.MARK]).get(rule.MARK, "")
        action, *text = answer.lower().split(maxsplit=1) or [""]
        keeps_name = bool(text) and text[0].startswith(f"{rule.MARK_NAME.lower()}:")
        if action in ("ignore", "strip") or (action == "replace" and not keeps_name):
            yield Gap(
                f"{parameter} would remove the field {rule.MARK_NAME}",
                sanitize(f"put '/^{rule.MARK_NAME}:/ DUNNO' first in {listed[0]}"),
            )
