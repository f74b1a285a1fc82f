"""Whether Postfix's files have it mark all mail from strangers."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from idmx_milter.config.model import Network
from idmx_milter.postfix.border import marks, rule
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.syntax import split_list
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.text import sanitize

RUN_SETUP = "run 'postfix-idmx setup'"


@dataclass(frozen=True)
class Gap:
    cause: str
    remedy: str = RUN_SETUP


# For a rule that has no record yet. Only root can end the processes that have the old table.
OLD_HEADER_CHECKS = Gap("Postfix may still run with header checks that remove the mark")


def find_gaps(snapshot: PostfixSnapshot, strangers: Collection[Network]) -> list[Gap]:
    """Blocks, and raises PostfixError if a table cannot be asked."""
    return [*unguarded(snapshot.settings, strangers), *_lost_marks(snapshot)]


def unguarded(settings: Settings, strangers: Collection[Network]) -> Iterator[Gap]:
    """One gap for each smtpd at which a stranger would miss the rule."""
    for service in rule.entrances(settings):
        smtpd, where = settings.seen_by(service), f"{rule.LIST} of {service.key}"
        late = (rule.LIST, "smtpd_end_of_data_restrictions")
        if any(rule.walk(smtpd.items(name), smtpd, strangers).refused for name in late):
            continue
        obstacle = rule.obstacle(smtpd, strangers)
        if obstacle is None:
            if service.name.startswith(names.INBOUND_SMTPD) and smtpd["mynetworks"]:
                yield Gap(
                    f"{service.key} lacks '-o mynetworks=', so outside mail could pass for yours"
                )
        elif obstacle in ("", "permit"):
            yield Gap(f"{where} lacks ${rule.RULE}")
        # postconf leaves the rule out while no list names it.
        elif smtpd[rule.RULE] and not rule.is_rule(smtpd[rule.RULE], strangers):
            yield Gap(
                f"{rule.RULE} is not the rule that this release and outbound.strangers call for",
                f"{RUN_SETUP}; if you wire by hand, 'setup --dry-run' prints the rule",
            )
        else:
            yield Gap(
                sanitize(
                    f"in {where}, {obstacle} may accept a stranger's mail before it is marked"
                ),
                f"start that list with {', '.join(rule.TRUSTED)}, or move the check to"
                f" smtpd_end_of_data_restrictions; then {RUN_SETUP}",
            )


def _lost_marks(snapshot: PostfixSnapshot) -> Iterator[Gap]:
    settings = snapshot.settings
    carriers = {names.TRANSPORT, *(name.partition(":")[0] for name in rule.filters(settings))}
    checks: dict[tuple[str, ...], str] = {}
    for service in settings.services:
        seen = settings.seen_by(service)
        if service.command == "cleanup" and service.name != names.FALLBACK_CLEANUP:
            checks.setdefault(tuple(seen.items("header_checks")), "header_checks")
            if marks.NAME.lower() in split_list(seen["message_drop_headers"].lower()):
                yield Gap(f"message_drop_headers names {marks.NAME}", "take it out of that list")
        elif service.command in ("smtp", "lmtp") and service.name in carriers:
            tables = seen.items(f"{service.command}_header_checks")
            checks.setdefault(tuple(tables), "smtp_header_checks")
    for listed, parameter in checks.items():
        if any(map(_removes_mark, snapshot.lookup(listed, marks.ALL).values())):
            yield Gap(
                f"{parameter} would remove the field {marks.NAME}",
                sanitize(f"put '/^{marks.NAME}:/ DUNNO' first in {listed[0]}, then {RUN_SETUP}"),
            )


def _removes_mark(answer: str) -> bool:
    action, *text = answer.lower().split(maxsplit=1) or [""]
    keeps_name = bool(text) and text[0].startswith(f"{marks.NAME.lower()}:")
    return action in ("ignore", "strip") or (action == "replace" and not keeps_name)
