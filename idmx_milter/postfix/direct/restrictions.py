"""The access tables and policy services that could act on a message unseen by any milter."""

import re
from collections.abc import Iterator, Sequence

from idmx_milter.postfix.border.rule import TRUSTED
from idmx_milter.postfix.direct.table_results import action_of, results_of
from idmx_milter.postfix.direct.vouching import address_of
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.syntax import is_table, split_list
from idmx_milter.postfix.settings.values import RESTRICTION_LISTS, Settings

# After these a milter gets no message, or gets it with their work done. See access(5).
_SEEN_ACTION = re.compile(
    r"OK|RELAY|DUNNO|INFO|WARN|PREPEND|REJECT|DISCARD|HANGUP|DEFER(?:_IF_PERMIT|_IF_REJECT)?|[0-9]+"
)
_BUILT_IN = re.compile(r"(?i)(?:permit|reject|defer)\w*|warn_if_reject")
_NO_RELAY = ("reject", "defer", "reject_unauth_destination", "defer_unauth_destination")


def unseen_checks(smtpd: Settings, postfix: Postfix, trusted: bool) -> Iterator[tuple[str, str]]:
    """Each with its list. `trusted` says that the client has logged in or is in mynetworks."""
    for parameter in RESTRICTION_LISTS:
        for check in _reached(smtpd.items(parameter), smtpd, trusted):
            if not _is_seen(check, smtpd, postfix):
                yield parameter, check


def all_checks(smtpd: Settings) -> list[str]:
    lists = [*RESTRICTION_LISTS, *smtpd.items("smtpd_restriction_classes")]
    return [word for name in lists for word in map(address_of, smtpd.items(name)) if is_table(word)]


def may_relay(smtpd: Settings) -> bool:
    return next(iter(smtpd.items("smtpd_relay_restrictions")), "").lower() not in _NO_RELAY


def _reached(
    words: Sequence[str], smtpd: Settings, trusted: bool, within: tuple[str, ...] = ()
) -> Iterator[str]:
    """The tables and policy services in a list, and in the classes that it names."""
    classes = smtpd.items("smtpd_restriction_classes")
    passed: set[str] = set()
    previous = ""
    for word in words:
        final = word.lower() in ("permit", "reject") and "warn_if_reject" not in passed
        if final or (trusted and passed.issuperset(TRUSTED)):
            return
        if word in classes:
            if word not in within:
                yield from _reached(smtpd.items(word), smtpd, trusted, (*within, word))
        elif previous == "check_policy_service" or is_table(address_of(word)):
            yield address_of(word)
        previous = word.lower()
        passed.add(previous)


def _is_seen(check: str, smtpd: Settings, postfix: Postfix) -> bool:
    """A result may also be a list of restrictions."""
    classes, results = smtpd.items("smtpd_restriction_classes"), results_of(check, postfix)
    return results is not None and all(
        _SEEN_ACTION.fullmatch(action_of(result))
        or all(_BUILT_IN.fullmatch(word) and word not in classes for word in split_list(result))
        for result in results
    )
