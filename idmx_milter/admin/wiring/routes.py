"""Shows our routes to the queue manager alone, in a table that cannot fail. No I/O.

Any other kind of table defers mail when it cannot be read. A memcache table takes the answer of
its backup instead, and ours has nothing in it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from idmx_milter.postfix.routing.required import static_routes
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.syntax import Service, appended, reference_to
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.errors import OperatorError

_HOOK = f"${names.ROUTES_HOOK}"
_RESOLVER_OPTION = "rewrite_service_name"
_TRANSPORT_MAPS = reference_to("transport_maps")
# Address probes pass the queue manager too. Where we have a route, this answers "no change" first.
_PROBES = "address_verify_transport_maps"
_NO_ROUTE = f"${{{names.ROUTES_HOOK}?{{pipemap:{{unionmap:{{{_HOOK}}},{names.NO_CHANGE}}}}}}}"
# They stand beside the table's name, so that it is never opened without its backup.
_TABLE_OPTIONS = {
    "idmx_policy_memcache": f"unix:{names.POLICY_SOCKET}",
    "idmx_policy_backup": "inline:{-=-}",
    "idmx_policy_max_try": "1",
    "idmx_policy_timeout": "1",
}
# Each expands to nothing, and keeps postconf from calling the parameter unused.
_IN_USE = "".join(f"${{{name}?}}" for name in _TABLE_OPTIONS)


def parameters(main: Mapping[str, str]) -> dict[str, str]:
    own_maps = main.get("transport_maps", "")
    changes = {names.ROUTES_HOOK: "", "transport_maps": appended(own_maps, _HOOK)}
    for name, value in main.items():
        if _TRANSPORT_MAPS.search(value) and name not in (*changes, _PROBES, "proxy_read_maps"):
            changes[name] = _TRANSPORT_MAPS.sub(lambda _: own_maps, value).strip()
    if _TRANSPORT_MAPS.search(for_probes := main.get(_PROBES, "$transport_maps")):
        changes[_PROBES] = f"{_NO_ROUTE}, {for_probes}"
    return changes


def with_resolver(
    services: Sequence[Service], settings: Settings, required: Collection[Domain]
) -> list[Service]:
    """The queue manager gets a copy of its rewrite service, in which the hook is our table."""
    written = {service.key: service for service in services}
    manager = settings.queue_manager
    original = settings.service(settings.seen_by(manager)[_RESOLVER_OPTION])
    if not (manager and original):
        raise OperatorError("master.cf lacks the queue manager or its rewrite service")
    manager, original = written[manager.key], written[original.key]
    name = names.RESOLVER + (f"-{original.name}" if _RESOLVER_OPTION in manager.options else "")
    tables = [*static_routes(required), names.POLICY_TABLE + _IN_USE]
    options = {names.ROUTES_HOOK: ",".join(tables)} | _TABLE_OPTIONS
    if (own_maps := original.options.get("transport_maps")) is not None:
        options["transport_maps"] = appended(own_maps, _HOOK)
    written[manager.key] = manager.with_options({_RESOLVER_OPTION: name})
    copy = replace(original, fields=(name, *original.fields[1:])).with_options(options)
    return [*written.values(), copy]


def without_resolver(service: Service) -> Service:
    """One of the operator's services, as it was."""
    if not (name := service.options.get(_RESOLVER_OPTION, "")).startswith(names.RESOLVER):
        return service
    if original := names.copied_resolver(name, usual=""):
        return service.with_options({_RESOLVER_OPTION: original})
    return service.without_option(_RESOLVER_OPTION)
