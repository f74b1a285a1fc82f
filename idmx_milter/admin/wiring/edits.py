"""What `setup` changes in main.cf and master.cf, and how it is taken out again. No I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from idmx_milter.admin.wiring import border, forged_results, queue_access, routes, sizes
from idmx_milter.admin.wiring.receiving import KEEPER_PARAMETERS, inbound_services
from idmx_milter.admin.wiring.sending import (
    can_refer_to,
    outbound_services,
    sender_clones,
    transport_parameters,
)
from idmx_milter.config.model import Config
from idmx_milter.postfix.border import rule as border_rule
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.names import (
    is_our_milter,
    is_our_service,
)
from idmx_milter.postfix.settings.syntax import (
    Service,
    appended,
    reference_to,
    referenced_name,
    split_list,
)
from idmx_milter.postfix.settings.values import Settings

# IDMX's floor of 25 MiB, with room for trace headers and the queue file's own records.
MESSAGE_SIZE_LIMIT = 27 * 1024 * 1024

MILTER = (
    f"{{ unix:{names.MILTER_SOCKET}, protocol=6, default_action=accept,"
    " connect_timeout=2s, command_timeout=4s, content_timeout=10s }"
)
_MILTER_LISTS = ("smtpd_milters", "non_smtpd_milters")
_PER_TRANSPORT = r"(destination_\w+|initial_destination_concurrency|transport_rate_delay)"
_OUR_ITEMS = (
    *(border_rule.RULE, forged_results.SPARING, queue_access.USER),
    *(names.ROUTES_HOOK, *names.HOOKS),
)
# For wiring that has no record. Any other name is the operator's, however it starts.
_OUR_PARAMETER = re.compile(
    rf"idmx(-smtp\S*)?_{_PER_TRANSPORT}|idmx_(milter|routes|border|domains|(partial_)?rewrites"
    "|header_checks|nested_checks|no_header_body_checks|forged_results|results_secret"
    "|milter_maps|result_keeper|size_limit|user)"
)
_EARLIER_TABLE = re.compile("unix:idmx/policy:|lmdb:idmx/restart")  # of releases up to 0.2.0


@dataclass(frozen=True)
class SetupRecord:
    """What setup wrote, so that the operator's later edits can be told from it."""

    main: Mapping[str, tuple[str | None, str]]  # the value before (None if unset) and after
    options: Mapping[str, list[str]]  # the names of the overrides in each service that it added


@dataclass(frozen=True)
class Files:
    """What main.cf and master.cf say, unexpanded."""

    main: Mapping[str, str]
    services: tuple[Service, ...]


def wire(files: Files, settings: Settings, config: Config, secret: str) -> Files:
    """`files` and `settings` describe a Postfix that is not wired."""
    main, services = dict(files.main), list(files.services)
    if config.inbound:
        parameters, services = sizes.with_room(services, settings, MESSAGE_SIZE_LIMIT)
        main |= parameters
    if config.signing:
        main |= _outbound_parameters(files.main) | queue_access.parameters(files.main)
        services = [_with_milter(service) for service in services]
        services = routes.with_resolver(services, settings, config.outbound.rollout.required)
        smtp_name = settings.smtp_service.name if settings.smtp_service else "smtp"
        smtp = next((s for s in services if s.name == smtp_name and s.command == "smtp"), None)
        clones = sender_clones(services, settings)
        services += [*outbound_services(smtp, settings), *clones.values()]
        copies = {name: clone.name for name, clone in clones.items()}
        main |= transport_parameters(files.main, smtp_name)
        main |= _transport_limits(files.main, copies | {smtp_name: names.FALLBACK_TRANSPORT})
    if config.inbound:
        # First, so that they lack the removal.
        bridges = inbound_services(services, settings, config.inbound)
        parameters, services = forged_results.with_removal(
            main, services, settings, config.inbound, secret
        )
        maps = appended(main.get("smtpd_milter_maps", ""), f"${names.MILTER_MAPS_HOOK}")
        main |= parameters | KEEPER_PARAMETERS | {"smtpd_milter_maps": maps}
        services += bridges
    if config.signing:
        parameters, services = border.with_border(main, services, settings, config)
        main |= parameters
        if not settings.service(lister := settings["showq_service_name"]):
            services.append(Service.parse(f"{lister} unix n - n - - showq"))
    return Files(main, tuple(services))


def _transport_limits(main: Mapping[str, str], clones: Mapping[str, str]) -> dict[str, str]:
    """Each clone is paced as the operator paces its original."""
    return {
        clone + name.removeprefix(original): f"${{{name}}}" if can_refer_to(name) else main[name]
        for original, clone in clones.items()
        for name in main
        if re.fullmatch(rf"{re.escape(original)}_{_PER_TRANSPORT}", name)
    }


def _outbound_parameters(main: Mapping[str, str]) -> dict[str, str]:
    milters = {name: _milter_last(main.get(name, "")) for name in _MILTER_LISTS}
    return {"idmx_milter": MILTER} | milters | routes.parameters(main)


def _with_milter(service: Service) -> Service:
    """An override that names no milter, as behind a content filter, stays so."""
    lists = {name: value for name, value in service.options.items() if name in _MILTER_LISTS}
    return service.with_options({name: _milter_last(v) for name, v in lists.items() if v})


def _milter_last(milters: str) -> str:
    if any(reference_to(name).search(milters) for name in _MILTER_LISTS):
        return milters  # it inherits ours
    return appended(milters, "$idmx_milter")


def record_of(unwired: Files, wired: Files) -> SetupRecord:
    before, theirs = unwired.main, {service.key for service in unwired.services}
    return SetupRecord(
        {n: (before.get(n), after) for n, after in wired.main.items() if before.get(n) != after},
        {s.name: list(s.options) for s in wired.services if s.key not in theirs},
    )


def with_added_options(wired: Files, current: Files, record: SetupRecord) -> Files:
    """Keeps the overrides that the operator has added to our services."""
    present = {service.name: service for service in current.services if is_our_service(service)}

    def keeping(service: Service) -> Service:
        ours = {*service.options, *record.options.get(service.name, ())}
        options = present[service.name].options if service.name in present else {}
        return service.with_options({n: value for n, value in options.items() if n not in ours})

    return Files(wired.main, tuple(map(keeping, wired.services)))


def with_fallback_transport(wanted: Files, current: Files) -> Files:
    """Mail that has fallen back names that service or a clone, and would be stuck without it."""
    staying = {service.key for service in wanted.services}
    clients = (s for s in current.services if s.name.startswith(names.FALLBACK_TRANSPORT))
    return Files(wanted.main, (*wanted.services, *(s for s in clients if s.key not in staying)))


def unwire(files: Files, record: SetupRecord) -> Files:
    """Restores what setup changed. From values edited since, it only takes our items out."""
    main: dict[str, str] = {}
    for name, value in files.main.items():
        before, after = record.main.get(name, (None, None))
        restored = before if value == after else _without_ours(value)
        we_made_it = name.startswith("idmx") and name in record.main and before is None
        if restored is not None and not (we_made_it or _OUR_PARAMETER.fullmatch(name)):
            main[name] = restored
    services = [
        routes.without_resolver(sizes.without_room(service))
        .without_option(border_rule.RULE)
        .with_options(
            {n: _without_ours(v) for n, v in service.options.items() if _without_ours(v) != v}
        )
        for service in files.services
        if not is_our_service(service) and service.name not in record.options
    ]
    return Files(main, tuple(forged_results.without_removal(s, main) for s in services))


def has_our_items(value: str) -> bool:
    return _without_ours(value) != value


def _without_ours(value: str) -> str:
    for item in split_list(value):
        ours = is_our_milter(item) or _EARLIER_TABLE.search(item)
        if ours or referenced_name(item) in _OUR_ITEMS or f"${{{names.ROUTES_HOOK}?" in item:
            value = re.sub(rf"(,\s*|\s+|^){re.escape(item)}", "", value, count=1).lstrip(", ")
    return value
