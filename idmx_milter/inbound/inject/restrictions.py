"""Port 25's restriction lists, less what judges the connecting host. No I/O."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from idmx_milter.postfix.border.rule import RULE, TRUSTED
from idmx_milter.postfix.settings.syntax import is_table, split_list, unbrace
from idmx_milter.postfix.settings.values import RESTRICTION_LISTS, Settings

POLICY = "check_policy_service"
_RELAY = "smtpd_relay_restrictions"
DATA, END_OF_DATA = "smtpd_data_restrictions", "smtpd_end_of_data_restrictions"
_BEFORE_CONTENT = (*RESTRICTION_LISTS[:5], DATA)
_WARN = "warn_if_reject"
_TAKE_ARGUMENT = ("check_", "reject_rbl", "reject_rhsbl", "permit_dnswl", "permit_rhswl", "sleep")
_TAKE_NONE = ("check_relay_domains", "check_recipient_maps")
_HOST_TABLES = ("check_client_", "check_reverse_client_", "check_helo_")
_HOST_RULES = (
    *("reject_rbl", "reject_maps_rbl", "sleep"),
    *("reject_rhsbl_client", "reject_rhsbl_reverse_client", "reject_rhsbl_helo"),
    *("reject_unknown_client", "reject_unknown_reverse_client_hostname"),
    *(
        f"reject_{fault}_{name}"
        for fault in ("invalid", "non_fqdn", "unknown")
        for name in ("helo_hostname", "hostname")
    ),
)
# Rewrites the results of an access table. warn_if_reject would also cover a class that it picks.
_NO_REFUSALS = (
    "regexp:{{/^((reject|defer(_if_permit)?)([[:blank:]]|$)|[45][0-9][0-9][[:blank:]])/ DUNNO},"
    "{/(.+)/ $1}}"
)
_NOTHING = "permit_mynetworks"  # which is empty in a copy. A class must have some rule.


@dataclass(frozen=True)
class Restriction:
    name: str
    argument: str = ""
    only_warns: bool = False

    def __str__(self) -> str:
        return " ".join(filter(None, [_WARN * self.only_warns, self.name, self.argument]))

    @property
    def policy_service(self) -> str | None:
        return service_name(self.argument) if self.name == POLICY else None

    @property
    def warning(self) -> "Restriction":
        """A table's other actions, such as OK, FILTER and HOLD, still apply."""
        return replace(self, only_warns=True)

    @property
    def is_host_table(self) -> bool:
        return self.name.startswith(_HOST_TABLES) and is_table(self.argument)

    @property
    def without_refusals(self) -> "Restriction":
        """The rules and classes that the table names may still refuse."""
        return replace(self, argument=f"pipemap:{{{self.argument},{_NO_REFUSALS}}}")


Lists = dict[str, list[Restriction]]


def service_name(written: str) -> str:
    """Of a policy service, without the restriction's name or the settings in braces."""
    words = split_list(unbrace(written.lower().removeprefix(POLICY).strip()))
    return words[0] if words else ""


def restriction_lists(smtpd: Settings) -> Lists:
    """The lists and the classes, without our border rule."""
    classes = smtpd.items("smtpd_restriction_classes")
    border = " ".join(smtpd.items(RULE))
    return {
        name: list(_parse(name, " ".join(smtpd.items(name)).replace(border, ""), classes))
        for name in (*RESTRICTION_LISTS, *classes)
    }


def _parse(parameter: str, text: str, classes: Sequence[str]) -> Iterator[Restriction]:
    words, only_warns = iter(split_list(" ".join(text.split()))), False
    for word in words:
        name = word if word in classes else word.lower()
        if is_table(word):  # short for the list's own kind of check
            yield Restriction(f"check_{parameter.split('_')[-2:][0]}_access", word, only_warns)
        elif name.startswith(_TAKE_ARGUMENT) and name not in (*_TAKE_NONE, *classes):
            yield Restriction(name, next(words, ""), only_warns)
        elif name != _WARN:
            yield Restriction(name, "", only_warns)
        only_warns = name == _WARN


def policy_services(smtpd: Settings) -> list[str]:
    rules = (rule for listed in restriction_lists(smtpd).values() for rule in listed)
    return list(dict.fromkeys(filter(None, (rule.policy_service for rule in rules))))


def for_trusted(smtpd: Settings, skips: Collection[str]) -> Lists:
    """`skips` names policy services."""
    skipped, lists = set(map(service_name, skips)), restriction_lists(smtpd)
    for name, rules in lists.items():
        lists[name] = [
            rule.without_refusals if rule.is_host_table else rule
            for rule in rules
            if rule.policy_service not in skipped
            and not (rule.name.startswith(_HOST_RULES) and rule.name not in lists)
        ] or [Restriction(_NOTHING)] * (name not in RESTRICTION_LISTS)
    return lists


def for_own(smtpd: Settings) -> Lists:
    """For an envelope that has passed all rules already. Only the tables' actions are left."""
    lists = restriction_lists(smtpd)
    for name in _BEFORE_CONTENT:
        acting = (r for r in lists[name] if r.name.endswith("_access") or r.name in lists)
        lists[name] = [rule.warning for rule in acting]
    if lists[DATA]:  # these match nobody here, and give the border rule its place
        lists[DATA][:0] = map(Restriction, TRUSTED)
    return lists


def may_refuse(rules: Sequence[Restriction]) -> bool:
    """The bridge itself never pipelines out of turn."""
    harmless = ("permit", "reject_unauth_pipelining")
    return any(not (rule.only_warns or rule.name.startswith(harmless)) for rule in rules)


def judges_host(lists: Lists, name: str) -> bool:
    """Whether that list, or a class that it names, has a rule about the connecting host."""
    rules = [each for rule in lists[name] for each in lists.get(rule.name, [rule])]
    return any(rule.name.startswith((*_HOST_TABLES, *_HOST_RULES)) for rule in rules)


def hides_relay_denial(lists: Lists) -> bool:
    """As `permit_auth_destination, reject` does, whose refusal is like any other."""
    return Restriction("reject") in (*lists[_RELAY], *lists["smtpd_recipient_restrictions"])


def without_relaying(lists: Lists) -> Lists:
    """A rule that was left out may have been all that stood before a `permit`."""
    return lists | {_RELAY: [Restriction("reject_unauth_destination"), *lists[_RELAY]]}
