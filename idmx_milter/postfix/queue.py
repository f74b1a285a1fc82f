"""Postfix's queue, through postqueue(1)."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from idmx_milter.postfix.settings.instance import Postfix, PostfixError
from idmx_milter.postfix.settings.values import Settings

# Words in the reason for a delay. The second is what a dead policy daemon leaves.
AT_OUR_TRANSPORT = "[idmx/"
LOOKUP_FAILED = "address resolver failure"
_LISTING_TIMEOUT = 120


@dataclass(frozen=True)
class Queued:
    queue_id: str
    queue: str  # deferred, active, hold, incoming or maildrop
    sender: str
    arrived: int
    recipients: list[tuple[str, str]]  # each address, and why it was last delayed


def can_list(settings: Settings) -> bool:
    """Without showq(8), each try would have postqueue log that the mail system is down."""
    return settings.service(settings["showq_service_name"]) is not None


def list_queue(postfix: Postfix) -> Iterator[Queued]:
    for line in filter(None, postfix.run("postqueue", "-j", timeout=_LISTING_TIMEOUT).split("\n")):
        try:
            entry = json.loads(line, strict=False)
        except ValueError:
            raise PostfixError("postqueue -j printed a line that is not JSON") from None
        recipients = [(to["address"], to.get("delay_reason", "")) for to in entry["recipients"]]
        yield Queued(
            entry["queue_id"],
            entry["queue_name"],
            entry["sender"],
            entry["arrival_time"],
            recipients,
        )


def retry_now(postfix: Postfix, queue_id: str) -> None:
    """Has no effect on a message that is active, on hold or gone."""
    postfix.run("postqueue", "-i", queue_id, timeout=10)


def is_bound_for(postfix: Postfix, transport: str) -> bool:
    """Whether a queued message names `transport`, or a clone beside it, as its content filter."""
    for message in list(list_queue(postfix)):
        try:
            envelope = postfix.run("postcat", "-qe", message.queue_id)
        except PostfixError:
            continue  # it has just left
        if f"\ncontent_filter: {transport}" in envelope:
            return True
    return False
