"""Has Postfix remove Authentication-Results in the bridge's name from SMTP mail (RFC 8601 §5).

A header check for all mail would also remove the true field, when the message comes in and again
after each filter. So only the smtpd services that strangers reach get it, through a copy of their
cleanup service. In front of a proxy filter there is no cleanup, and behind it both kinds of mail
share one. There the bridge adds a secret to its field, which the check takes off again.
"""

from collections.abc import Mapping, Sequence

from idmx_milter.config.model import Inbound
from idmx_milter.inbound.authserv import authserv_ids
from idmx_milter.postfix import border_rule, names
from idmx_milter.postfix.settings import RESTRICTION_LISTS, Settings, port_of
from idmx_milter.postfix.syntax import Service, reference_to

TABLE = "idmx_forged_results"
_COPY = f"{names.INBOUND_SMTPD}-"
_SOLE_CHECK = f"{_COPY}sole-"  # a copy without the operator's checks
_CLEANUP, _OVERRIDES = "cleanup_service_name", "receive_override_options"
_NO_CHECKS = "no_header_body_checks"
_LIFTED = f"idmx_{_NO_CHECKS}"  # empty; it stands where that word stood, for the undo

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
    returns = any(_takes_mail_back(service, settings) for service in guarded.values())
    parameters = {
        "header_checks": _with_hook(main.get("header_checks", "")),
        names.HEADER_CHECKS_HOOK: "",
        TABLE: _table(inbound, settings, with_secret=returns),
    }
    if returns:
        parameters[names.RESULTS_SECRET] = secret
    wired, copies = [], {}
    for service in services:
        key = f"{settings.seen_by(service)[_CLEANUP]}/unix" if service.key in guarded else ""
        cleanup = next((other for other in services if other.key == key), None)
        if cleanup and not settings.seen_by(service)["smtpd_proxy_filter"]:
            overrides = service.options.get(_OVERRIDES, "")
            unchecked = _NO_CHECKS in overrides
            copy = _sole_check(cleanup) if unchecked else _added_check(cleanup, main)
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
    if not (copy := service.options.get(_CLEANUP, "")).startswith(_COPY):
        return service
    original = copy.removeprefix(_SOLE_CHECK).removeprefix(_COPY)
    if original == main.get(_CLEANUP, "cleanup"):
        return service.without_option(_CLEANUP)
    return service.with_options({_CLEANUP: original})


def places_for_check(settings: Settings) -> list[Service]:
    """The smtpd services whose cleanup must have it. One with a proxy filter cannot."""
    entries = _strangers_entries(settings)
    proxied = [entry for entry in entries if settings.seen_by(entry)["smtpd_proxy_filter"]]
    returns = [s for s in settings.services if proxied and _takes_mail_back(s, settings)]
    return [entry for entry in entries if entry not in proxied] + (returns or proxied)


def has_check(cleanup: Service, main: Mapping[str, str]) -> bool:
    """Both are unexpanded."""
    own = {**main, **cleanup.options}
    hooked = reference_to(names.HEADER_CHECKS_HOOK).search(own.get("header_checks", ""))
    return bool(hooked and reference_to(TABLE).search(own.get(names.HEADER_CHECKS_HOOK, "")))


def _strangers_entries(settings: Settings) -> list[Service]:
    """The operator's smtpd services that may take a stranger's mail from the network."""

    def refuses_strangers(smtpd: Settings) -> bool:
        return any(border_rule.walk(smtpd.items(name), smtpd).refused for name in RESTRICTION_LISTS)

    return [
        service
        for service in settings.services
        if service.command == "smtpd"
        and not names.is_our_service(service)
        and not _takes_mail_back(service, settings)
        and not refuses_strangers(settings.seen_by(service))
    ]


def _takes_mail_back(service: Service, settings: Settings) -> bool:
    """From a filter, which may be in another container. IDMX mail passes there too."""
    seen = settings.seen_by(service)
    return (
        service.command == "smtpd"
        and not names.is_our_service(service)
        and bool(border_rule.filters(settings))
        and not (seen["content_filter"] or seen["smtpd_proxy_filter"])
        and service.fields[1] != "pass"
        and port_of(service) not in (25, 465, 587)
    )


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


def _with_hook(checks: str) -> str:
    """The operator's list stays in one place, so that later edits apply to all mail."""
    separator = ", " if " " in checks else ","
    return separator.join(filter(None, [f"${names.HEADER_CHECKS_HOOK}", checks]))


def _added_check(cleanup: Service, main: Mapping[str, str]) -> Service:
    own = {"nested_header_checks": "$header_checks", **main, **cleanup.options}
    checks, options = own.get("header_checks", ""), {names.HEADER_CHECKS_HOOK: f"${TABLE}"}
    if "header_checks" in cleanup.options:
        options["header_checks"] = _with_hook(checks)
    # An attached message is part of the body, which a DKIM signature covers.
    nested, count = reference_to("header_checks").subn(
        lambda _: checks, own["nested_header_checks"]
    )
    if count:
        options["nested_header_checks"] = nested
    return _renamed(cleanup, _COPY).with_options(options)


def _sole_check(cleanup: Service) -> Service:
    others = dict.fromkeys(("mime_header_checks", "nested_header_checks", "body_checks"), "")
    ours = {names.HEADER_CHECKS_HOOK: f"${TABLE}", "header_checks": _with_hook("")}
    return _renamed(cleanup, _SOLE_CHECK).with_options(ours | others)


def _renamed(service: Service, prefix: str) -> Service:
    return Service((prefix + service.name, *service.fields[1:]), service.arguments)
