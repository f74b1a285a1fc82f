"""Which parts of our wiring are missing, as after a mail stack has rewritten Postfix's files."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from prometheus_client import Gauge

from idmx_milter.config.model import Network
from idmx_milter.postfix.border.gaps import find_gaps
from idmx_milter.postfix.routing.conflicts import conflict_in, lacking_services, stale_copy_in
from idmx_milter.postfix.settings import files, names
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.values import Settings

WIRING_FAULTS = Gauge("idmx_wiring_fault", "1 while this part of the wiring is wrong", ["part"])

_MILTER_LISTS = ("smtpd_milters", "non_smtpd_milters")


def sending_faults(postfix: PostfixSnapshot, strangers: Sequence[Network]) -> dict[str, str | None]:
    """For each part, the first thing wrong with it. Blocks."""
    settings, directory = postfix.settings, postfix.postfix.config_dir
    lacking = [*lacking_services(settings), *lost_services(directory, settings)]
    parameter = next(_lost_parameters(directory), None)
    return {
        "routes": next(_route_faults(postfix), None),
        "services": f"master.cf lacks the service {lacking[0]}" if lacking else None,
        "milter": next(_without_milter(settings), None),
        "border": next((gap.cause for gap in find_gaps(postfix, strangers)), None),
        "settings": parameter and f"main.cf lacks {parameter}",
    }


def publish(faults: Mapping[str, str | None]) -> None:
    for part, fault in faults.items():
        WIRING_FAULTS.labels(part).set(fault is not None)


def lost_services(config_dir: Path, settings: Settings) -> list[str]:
    present = {service.name for service in settings.services}
    return [name for name in _written_by_setup(config_dir, "options") if name not in present]


def _route_faults(postfix: PostfixSnapshot) -> Iterator[str]:
    if not postfix.has_our_routes:
        yield "the queue manager does not ask for our routes"
    else:
        yield from _stale_resolver(postfix)
    yield from filter(None, (conflict_in(postfix), stale_copy_in(postfix)))


def _stale_resolver(postfix: PostfixSnapshot) -> Iterator[str]:
    for name in postfix.resolver.options if postfix.resolver else ():
        copied = [
            item for item in postfix.queue_routing.items(name) if not names.is_our_table(item)
        ]
        if postfix.routing.items(name) != copied[: len(postfix.routing.items(name))]:
            yield f"{names.RESOLVER} lacks the rewrite service's {name}, so queued mail ignores it"


def _lost_parameters(config_dir: Path) -> Iterator[str]:
    present = files.parameters(files.read(config_dir / "main.cf"))
    return (name for name in _written_by_setup(config_dir, "main") if name not in present)


def _written_by_setup(config_dir: Path, kind: str) -> list[str]:
    """Nothing if Postfix was wired by hand. `doctor` reports a record that is damaged."""
    try:
        return list(json.loads((config_dir / "idmx-setup.json").read_text())[kind])
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _without_milter(settings: Settings) -> Iterator[str]:
    lists = [(name, name, settings) for name in _MILTER_LISTS]
    lists += [
        (f"{name} of the service {service.key}", name, settings.seen_by(service))
        for service in settings.services
        for name in _MILTER_LISTS
        if service.options.get(name) and not names.is_our_service(service)
    ]
    for where, name, seen in lists:
        if not any(map(names.is_our_milter, seen.items(name))):
            yield f"{where} lacks our milter"
