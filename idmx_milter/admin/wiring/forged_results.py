"""Has Postfix remove Authentication-Results in the bridge's name from SMTP mail (RFC 8601 §5).

A header check for all mail would also remove the true field, when the message comes in and again
after each filter. So only the smtpd services that strangers reach get it, through a copy of their
cleanup service. In front of a proxy filter there is no cleanup, and behind it both kinds of mail
share one. There the bridge adds a secret to its field, which the check takes off again. The same
goes for a port that is open to strangers, and where a filter may hand mail back.

After a PASS or REDIRECT of the operator's, neither a check nor a milter sees more of the message.
Where that can happen, the copy drops all such fields that the client sent.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from idmx_milter.config.model import Inbound
from idmx_milter.inbound.authserv import authserv_ids
from idmx_milter.inbound.inject.copies import CLEANUP_COPY
from idmx_milter.inbound.inject.port_25 import refuses_strangers
from idmx_milter.postfix.border import rule as border_rule
from idmx_milter.postfix.direct.table_results import action_of, results_of
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.syntax import Service, reference_to
from idmx_milter.postfix.settings.values import Settings, port_of

TABLE = "idmx_forged_results"
_SOLE_CHECK = f"{CLEANUP_COPY}sole-"  # a copy without the operator's checks
_CLEANUP, _OVERRIDES = "cleanup_service_name", "receive_override_options"
_NO_CHECKS = "no_header_body_checks"
_LIFTED = f"idmx_{_NO_CHECKS}"  # empty; it stands where that word stood, for the undo
# An attached message is part of the body, which a DKIM signature covers. Its fields meet
# $header_checks too, so a table in front of that answers for those that ours would change.
_NESTED, SPARING = "nested_header_checks", "idmx_nested_checks"
_HOOK = names.HEADER_CHECKS_HOOK
_SPARING_TABLE = f"${{{_HOOK}?{{pipemap:{{${_HOOK}, static:DUNNO}}}}}}"
_DROP, _DROPPED_FIELD = "message_drop_headers", "authentication-results"

_FIELD = "^Authentication-Results:"
_BEFORE_NAME = _FIELD + '["[:space:]]*([(].*[)"[:space:]])?'
_AFTER_NAME = "[.]*[^a-z0-9._-]"


def with_removal(
    main: Mapping[str, str],
    services: Sequence[Service],
    settings: Settings,
    inbound: Inbound,
    secret: str,
) -> tuple[dict[str, str], list[Service]]:
    """The parameters to set, and all services."""
    guarded = {service.key: service for service in places_for_check(settings)}
    returns = any(_may_take_mail_back(service, settings) for service in guarded.values())
    parameters = {
        "header_checks": _with_hook(main.get("header_checks", "")),
        _HOOK: "",
        TABLE: _table(inbound, settings, with_secret=returns),
        SPARING: _SPARING_TABLE,
    }
    if (nested := _sparing(main.get(_NESTED, "$header_checks"))) != main.get(_NESTED):
        parameters[_NESTED] = nested
    if returns:
        parameters[names.RESULTS_SECRET] = secret
    wired, copies = [], {}
    for service in services:
        key = f"{settings.seen_by(service)[_CLEANUP]}/unix" if service.key in guarded else ""
        cleanup = next((other for other in services if other.key == key), None)
        if cleanup and not settings.seen_by(service)["smtpd_proxy_filter"]:
            overrides = service.options.get(_OVERRIDES, "")
            unchecked = _NO_CHECKS in overrides
            copy = _sole_check(cleanup) if unchecked else _added_check(cleanup)
            if not (unchecked or returns) and can_be_evaded(seen := settings.seen_by(cleanup)):
                dropped = [*seen.items(_DROP), _DROPPED_FIELD]
                copy = copy.with_options({_DROP: ",".join(dropped)})
            copies[copy.key] = copy
            service = service.with_options({_CLEANUP: copy.name})
            if unchecked:
                parameters[_LIFTED] = ""
                lifted = overrides.replace(_NO_CHECKS, f"${_LIFTED}")
                service = service.with_options({_OVERRIDES: lifted})
        wired.append(service)
    return parameters, [*wired, *copies.values()]


def without_removal(service: Service, main: Mapping[str, str]) -> Service:
    """One of the operator's services, as it was."""
    if f"${_LIFTED}" in (overrides := service.options.get(_OVERRIDES, "")):
        service = service.with_options({_OVERRIDES: overrides.replace(f"${_LIFTED}", _NO_CHECKS)})
    if not (copy := service.options.get(_CLEANUP, "")).startswith(CLEANUP_COPY):
        return service
    original = copy.removeprefix(_SOLE_CHECK).removeprefix(CLEANUP_COPY)
    if original == main.get(_CLEANUP, "cleanup"):
        return service.without_option(_CLEANUP)
    return service.with_options({_CLEANUP: original})


def places_for_check(settings: Settings) -> list[Service]:
    """The smtpd services whose cleanup must have it. One with a proxy filter cannot."""
    entries = _strangers_entries(settings)
    proxied = [entry for entry in entries if settings.seen_by(entry)["smtpd_proxy_filter"]]
    returns = [s for s in settings.services if _may_take_mail_back(s, settings)]
    if not proxied and not any(entry in returns for entry in entries):
        return entries
    # The bridge will add the secret, so every way back must take it off.
    return [entry for entry in entries if entry not in proxied + returns] + (returns or proxied)


def has_check(cleanup: Service, main: Mapping[str, str]) -> bool:
    """Both are unexpanded."""
    own = {**main, **cleanup.options}
    hooked = reference_to(_HOOK).search(own.get("header_checks", ""))
    return bool(hooked and reference_to(TABLE).search(own.get(_HOOK, "")))


def can_be_evaded(cleanup: Settings) -> bool:
    """Whether an earlier field may end the checks before a forged one. It reads their tables."""
    if _DROPPED_FIELD in map(str.lower, cleanup.items(_DROP)):
        return False
    postfix = Postfix(Path(cleanup["config_directory"]))
    tables = {*cleanup.items("header_checks"), *cleanup.items("mime_header_checks")}
    return any(
        results is None or {"PASS", "REDIRECT"} & set(map(action_of, results))
        for results in (results_of(table, postfix) for table in tables)
    )


def _strangers_entries(settings: Settings) -> list[Service]:
    """The operator's smtpd services that may take a stranger's mail from the network."""
    return [
        service
        for service in settings.services
        if service.command == "smtpd"
        and not names.is_our_service(service)
        and not border_rule.is_return_port(service, settings)
        and not refuses_strangers(settings.seen_by(service))
    ]


def _may_take_mail_back(service: Service, settings: Settings) -> bool:
    """From a filter, which may be in another container. IDMX mail passes there too."""
    seen = settings.seen_by(service)
    return (
        service.command == "smtpd"
        and not names.is_our_service(service)
        and not all(_is_piped(name, settings) for name in border_rule.filters(settings))
        and not (seen["content_filter"] or seen["smtpd_proxy_filter"])
        and service.fields[1] != "pass"
        and port_of(service) not in (25, 465, 587)
    )


def _is_piped(content_filter: str, settings: Settings) -> bool:
    """Such a filter hands mail back by sendmail, where nothing would take the secret off."""
    transport = settings.service(content_filter.partition(":")[0])
    return bool(transport and transport.command == "pipe")


def _table(inbound: Inbound, settings: Settings, with_secret: bool) -> str:
    own = "|".join(authserv_ids(inbound, settings))
    true = f"/({_FIELD}.*)[[:space:]][(]${names.RESULTS_SECRET}[)]/ REPLACE $$1"
    rules = [
        *([true] if with_secret else []),
        f"/{_BEFORE_NAME}({own}){_AFTER_NAME}/ STRIP",
        # Other filters may report under this name before Postfix gets the message.
        f"/{_BEFORE_NAME}$myhostname{_AFTER_NAME}(.*[^a-z0-9._-])?idmx[^a-z0-9._-]/ STRIP",
        f'/{_FIELD}[[:space:]]*([(].*)?"[^";]*[\\\\]/ STRIP',  # a backslash hides the name
    ]
    return f"regexp:{{{', '.join(f'{{{rule}}}' for rule in rules)}}}"


def _with_hook(checks: str, hook: str = _HOOK) -> str:
    """The operator's list stays in one place, so that later edits apply to all mail."""
    separator = ", " if " " in checks else ","
    return separator.join(filter(None, [f"${hook}", checks]))


def _sparing(nested: str) -> str:
    exposed = reference_to("header_checks").search(nested)
    spared = reference_to(SPARING).search(nested)
    return _with_hook(nested, SPARING) if exposed and not spared else nested


def _added_check(cleanup: Service) -> Service:
    options = {_HOOK: f"${TABLE}"}
    if "header_checks" in cleanup.options:
        options["header_checks"] = _with_hook(cleanup.options["header_checks"])
    if _NESTED in cleanup.options:
        options[_NESTED] = _sparing(cleanup.options[_NESTED])
    return _renamed(cleanup, CLEANUP_COPY).with_options(options)


def _sole_check(cleanup: Service) -> Service:
    others = dict.fromkeys(("mime_header_checks", "nested_header_checks", "body_checks"), "")
    ours = {_HOOK: f"${TABLE}", "header_checks": _with_hook("")}
    return _renamed(cleanup, _SOLE_CHECK).with_options(ours | others)


def _renamed(service: Service, prefix: str) -> Service:
    return Service((prefix + service.name, *service.fields[1:]), service.arguments)
