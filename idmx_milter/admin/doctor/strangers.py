"""Ways in which someone else could have mail signed as yours, though the border stands."""

import itertools
from collections.abc import Iterator

from idmx_milter.admin.doctor.finding import RUN_SETUP, Finding, Subject, error, note, warning
from idmx_milter.admin.domains import name_some
from idmx_milter.admin.gateways import find_gateways
from idmx_milter.postfix.border.rule import entrances
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.values import RESTRICTION_LISTS, Settings

_BINDS_SENDER = {f"reject_{kind}sender_login_mismatch" for kind in ("", "authenticated_", "known_")}


def strangers(subject: Subject) -> Iterator[Finding]:
    if subject.config.signing.wildcard:
        yield from _logins(subject.settings)
    found = find_gateways(subject.config, PostfixSnapshot(subject.postfix))
    for address, name in found.unlisted.items():
        yield error(
            f"your MX {name}[{address}] is in mynetworks, so strangers' mail that it passes on"
            " can be signed as yours",
            f"{RUN_SETUP}, which adds it to outbound.strangers",
        )
    if found.unanswered:
        yield note(f"DNS gave no answer about the MX of {name_some(found.unanswered)}")
    if found.in_front_of and not (found.unlisted or subject.config.outbound.strangers):
        yield note(
            f"the MX of {name_some(found.in_front_of)} is another host. If it passes mail on from"
            " an address in mynetworks, which DNS does not show, put that in outbound.strangers"
        )


def _logins(settings: Settings) -> Iterator[Finding]:
    free = [
        service.key
        for service in entrances(settings)
        if not names.is_our_service(service)
        and (smtpd := settings.seen_by(service)).enabled("smtpd_sasl_auth_enable")
        and not (smtpd["smtpd_sender_login_maps"] and _binds_sender(smtpd))
    ]
    if free:
        yield warning(
            f'on {", ".join(free)}, any login may use any sender, and [signing."*"] then signs for'
            " that sender's domain",
            "unless a policy service or milter sees to it, set smtpd_sender_login_maps and start"
            " smtpd_sender_restrictions with reject_authenticated_sender_login_mismatch",
        )


def _binds_sender(smtpd: Settings) -> bool:
    classes = smtpd.items("smtpd_restriction_classes")
    for name in RESTRICTION_LISTS:
        items = [
            i
            for each in smtpd.items(name)
            for i in (smtpd.items(each) if each in classes else [each])
        ]
        for previous, word in itertools.pairwise(["", *map(str.lower, items)]):
            if word in ("permit", "permit_sasl_authenticated"):
                break
            if word in _BINDS_SENDER and previous != "warn_if_reject":
                return True
    return False
