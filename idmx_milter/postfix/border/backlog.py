"""The mail that was queued before the border closed, followed until it has left.

No header field can be relied on to name it, so the queue is asked. A message is known by its
sender and time of arrival, which `postsuper -r` keeps. A filter or a command hands it back as
a new message, but only while it is active, and that costs it a recipient. So whenever either
is seen, the other queued mail of its sender joins the backlog.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from idmx_milter.postfix.queue import list_queue
from idmx_milter.postfix.settings.instance import Postfix

# So many hand-backs in a row are followed. Without a limit, a busy sender would never be clear.
_GENERATIONS = 3

Identity = tuple[str, int]  # the sender in lower case, and the time of arrival


@dataclass(frozen=True)
class Listing:
    recipients: Counter[Identity]  # how many each has left
    active: set[Identity]
    length: int  # of the whole queue


def list_messages(postfix: Postfix) -> Listing:
    """Blocks. It leaves out the null sender, which is never marked."""
    # One pass can miss a message that moves between queues.
    messages = {message.queue_id: message for _ in range(2) for message in list_queue(postfix)}
    listing = Listing(Counter(), set(), len(messages))
    for message in messages.values():
        if message.sender not in ("", "MAILER-DAEMON"):
            identity = message.sender.lower(), message.arrived
            listing.recipients[identity] += len(message.recipients)
            if message.queue == "active":
                listing.active.add(identity)
    return listing


class Backlog:
    def __init__(self, rows: list[tuple[str, int, int, int]]) -> None:
        self._messages = {(sender, at): (left, age) for sender, at, left, age in rows}
        self._senders = {sender for sender, _ in self._messages}
        self._active: set[str] = set()

    @classmethod
    def of(cls, listing: Listing) -> "Backlog":
        return cls([(*identity, left, 0) for identity, left in listing.recipients.items()])

    def add(self, listing: Listing, domains: Collection[str], before: float) -> None:
        """Takes in the messages with a sender in `domains` that arrived before that time."""
        for (sender, at), left in listing.recipients.items():
            if at < before and sender.rpartition("@")[2] in domains:
                self._messages.setdefault((sender, at), (left, 0))
                self._senders.add(sender)

    def rows(self) -> list[tuple[str, int, int, int]]:
        return [(*identity, *progress) for identity, progress in self._messages.items()]

    def has(self, sender: str | None) -> bool:
        """Here and below, None stands for any sender."""
        return bool(self._senders) if sender is None else sender in self._senders

    def is_delivering(self, sender: str | None) -> bool:
        return bool(self._active) if sender is None else sender in self._active

    def follow(self, listing: Listing, senders_change: bool) -> None:
        """With `senders_change`, a message may come back under any sender."""
        heirs: dict[str | None, int] = {}
        for identity, (left, generation) in self._messages.items():
            moved = identity in listing.active or listing.recipients[identity] != left
            if moved and generation < _GENERATIONS:
                sender = None if senders_change else identity[0]
                heirs[sender] = min(generation + 1, heirs.get(sender, _GENERATIONS))
        known, self._messages = self._messages, {}
        for identity, left in listing.recipients.items():
            inherited = heirs.get(None if senders_change else identity[0])
            if identity in known:
                self._messages[identity] = left, known[identity][1]
            elif inherited:
                self._messages[identity] = left, inherited
        self._senders = {sender for sender, _ in self._messages}
        self._active = {sender for sender, _ in listing.active & self._messages.keys()}
