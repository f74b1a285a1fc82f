"""The mail that was queued before the rule, for hosts whose header checks may hide its date.

It is known by its recipients. Mail for a hosted domain may yet be sent on to others, and is
known by its sender. Nothing here runs on the way of a delivery.
"""

from collections.abc import Iterable

from idmx_milter.postfix.queue import Queued, can_list, list_queue
from idmx_milter.postfix.routing.hosting import hosted, public_domains
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot

_WITHOUT_QUOTING = str.maketrans("", "", '"\\')


def labels(sender: str, recipients: Iterable[str]) -> set[str]:
    """All by which a backlog may know a message."""
    return {_sender_label(sender), *(_label("to", recipient) for recipient in recipients)}


def take(snapshot: PostfixSnapshot) -> frozenset[str]:
    """The labels of all that is queued. Blocks, and raises PostfixError or OSError."""
    pairs = {(message.sender, to) for message in _queued(snapshot) for to, _ in message.recipients}
    domains = {to: public_domains([to.partition("@")[2]]) for _, to in pairs}
    public = {domain for found in domains.values() for domain in found}
    elsewhere = public - hosted(snapshot, public)
    return frozenset(
        _label("to", to) if elsewhere.intersection(domains[to]) else _sender_label(sender)
        for sender, to in pairs
    )


def remaining(backlog: frozenset[str], snapshot: PostfixSnapshot, before: float) -> frozenset[str]:
    """Those that a message which arrived before that time still has. Blocks and raises too."""
    return backlog.intersection(
        label
        for message in _queued(snapshot)
        if message.arrived < before
        for label in labels(message.sender, (to for to, _ in message.recipients))
    )


def _queued(snapshot: PostfixSnapshot) -> list[Queued]:
    if not can_list(snapshot.settings):
        raise PostfixError("master.cf lacks the service showq")
    # One pass can miss a message that moves between queues.
    return [message for _ in range(2) for message in list_queue(snapshot.postfix)]


def _sender_label(sender: str) -> str:
    return _label("from", sender if "@" in sender else "")  # postqueue says MAILER-DAEMON


def _label(role: str, address: str) -> str:
    return f"{role} <{address.translate(_WITHOUT_QUOTING).lower()}>"
