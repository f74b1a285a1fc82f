"""Whether this Postfix instance is one that we can be wired into."""

import contextlib
import re
from pathlib import Path

from idmx_milter.postfix.routing.sender_routes import route_without_tables
from idmx_milter.postfix.settings.instance import Postfix, PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot

_OLDEST = (3, 7)  # the first with patterns written inside main.cf


def version_of(postfix: Postfix) -> str:
    """As built. Some operators set mail_version in main.cf to hide it."""
    postfix.require_configuration()
    return postfix.parameters("-d", "mail_version")["mail_version"]


def version_fault(version: str) -> str | None:
    if tuple(map(int, re.findall(r"[0-9]+", version)[:2])) >= _OLDEST:
        return None
    return f"Postfix {version} is too old: with our settings it would defer all incoming mail"


def other_sending_instance(snapshot: PostfixSnapshot) -> Path | None:
    """Under postmulti: the instance that delivers to other domains, if this one does not."""
    directories = snapshot.settings.items("multi_instance_directories")
    if not directories or _sends(snapshot):
        return None
    senders = []
    for directory in map(Path, directories):
        with contextlib.suppress(PostfixError):
            other = PostfixSnapshot(Postfix(directory))
            if _sends(other):
                senders.append((not other.settings.enabled("multi_instance_enable"), directory))
    return min(senders, key=lambda each: each[0])[1] if senders else None


def instance_advice(directory: Path) -> str:
    return (
        f"this instance of Postfix only hands mail on, and the one in {directory} sends it;"
        f' under [postfix], set config_dir = "{directory}"'
    )


def _sends(snapshot: PostfixSnapshot) -> bool:
    elsewhere = snapshot.lookup(snapshot.routing.items("transport_maps"), ["*"]).get("*", ":")
    hands_on = route_without_tables(snapshot).next_hop or elsewhere.partition(":")[2]
    return bool(snapshot.settings.smtp_service and not hands_on)
