"""Undoes smtp_generic_maps for a sender, to whom Postfix would send its reports. Blocks."""

import re
from collections.abc import Collection

from idmx_milter.postfix.routing.address_tables import find_addresses
from idmx_milter.postfix.routing.sender_routes import applied_already, route_without_tables
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.values import Settings

_PLAIN_ADDRESS = re.compile(r"[\w.!#$%&'*+/=?^`{|}~-]+@[\w.-]+", re.ASCII)


def generic_tables(postfix: PostfixSnapshot) -> list[str]:
    return postfix.smtp.items("smtp_generic_maps")


def is_rewritten_to(sender: str, rewritten: str, postfix: PostfixSnapshot) -> bool:
    found = _PLAIN_ADDRESS.fullmatch(sender) and _results([sender], postfix).get(sender)
    return _is_same(found, rewritten, postfix) if found else False


def are_left_alone(addresses: Collection[str], postfix: PostfixSnapshot) -> bool:
    return all(_is_same(new, old, postfix) for old, new in _results(addresses, postfix).items())


def checks_beside_generic(settings: Settings) -> list[str]:
    """If there are any, the SMTP client needs a clone that keeps only its generic tables."""
    made = applied_already(settings.smtp_service, settings) if settings.smtp_service else []
    others = [name for name in made if name != "smtp_generic_maps"]
    return others if others != made else []


def rewriting_filter(postfix: PostfixSnapshot) -> str | None:
    """A content filter that applies the generic tables, and nothing else a second time."""
    route, settings = route_without_tables(postfix), postfix.settings
    name = names.clone_of(route.transport) if checks_beside_generic(settings) else route.transport
    return f"{name}:{route.next_hop}" if settings.smtp_service and settings.service(name) else None


def _results(addresses: Collection[str], postfix: PostfixSnapshot) -> dict[str, str]:
    found = find_addresses(generic_tables(postfix), addresses, postfix)
    return {old: old.rpartition("@")[0] * new.startswith("@") + new for old, new in found.items()}


def _is_same(result: str, address: str, postfix: PostfixSnapshot) -> bool:
    return address.lower() in (result.lower(), f"{result}@{postfix.settings.origin}".lower())
