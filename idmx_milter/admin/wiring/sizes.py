"""Raises Postfix's size limits to what a receiver of IDMX must take."""

import re
from collections.abc import Sequence

from idmx_milter.postfix.border.rule import is_return_port
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import Settings

_LIMIT = "message_size_limit"
# Postfix refuses to deliver if one of these is below message_size_limit.
_STORES = ("mailbox_size_limit", "virtual_mailbox_limit")
# An override keeps its old value, for the undo and for a main.cf that has been rewritten.
_RAISED = re.compile(r"\$\{idmx_size_limit\?\{\d+\}:\{(.+)\}\}")


def with_room(
    services: Sequence[Service], settings: Settings, least: int
) -> tuple[dict[str, str], list[Service]]:
    """The parameters to set, and all services."""
    low = [name for name in (_LIMIT, *_STORES) if 0 < int(settings[name] or 0) < least]
    parameters, usual = dict.fromkeys(low, str(least)), int(settings[_LIMIT] or 0)
    expanded = {service.key: service for service in settings.services}

    def raised(service: Service) -> Service:
        """Room for what a filter adds is kept. A limit below the usual one is meant as such."""
        if _LIMIT not in low or _LIMIT not in service.options:
            return service
        room = int(settings.seen_by(expanded[service.key])[_LIMIT] or 0) - usual
        if room <= 0 or not (service.command == "cleanup" or is_return_port(service, settings)):
            return service
        parameters["idmx_size_limit"] = "yes"
        new, old = least + room, service.options[_LIMIT]
        return service.with_options({_LIMIT: f"${{idmx_size_limit?{{{new}}}:{{{old}}}}}"})

    return parameters, list(map(raised, services))


def without_room(service: Service) -> Service:
    found = _RAISED.fullmatch(service.options.get(_LIMIT, ""))
    return service.with_options({_LIMIT: found[1]}) if found else service
