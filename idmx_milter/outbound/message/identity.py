"""How a message is known again: after the milter, in each retry and after `postsuper -r`.

Postfix does not tell a transport which queue file it brings. There are two clues. XFORWARD IDENT
names the submission, but is absent for `sendmail` mail and may be from before a filter. The top
Received field names the queue file, unless a header check has removed it; then the top one is the
client's own text. Any lower one may be, since people send old messages again.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from idmx_milter.outbound.message.content import MessageContent
from idmx_milter.outbound.message.trace import Hop, Trace, is_received

_LABEL = re.compile(rb"(?i)(?:message-id|date|resent-[a-z-]+):")


@dataclass(frozen=True, slots=True)
class Handle:
    """One name under which the ledger may have the message."""

    fingerprint: bytes
    arrived: float | None = None  # the date of the Received field that gave the name, if one did
    proven: bool = False  # Postfix wrote that field for this very message
    refiltered: bool = False  # from before `postsuper -r` and a filter, which submits it anew


@dataclass(frozen=True, slots=True)
class Identity:
    handles: tuple[Handle, ...]  # a message that is new to the ledger is stored under the first
    queue_id: str  # the best guess; empty if there is none
    queue_ids: frozenset[str]  # that one, and those that it had when it was requeued
    submission_id: str  # XFORWARD IDENT
    labels: str  # a digest of the fields by which authors tell their messages apart

    @property
    def may_have_twins(self) -> bool:
        """Whether an identical second message could not be told from this one."""
        return not (self.submission_id or self.handles[0].proven)


def identify(
    sender: str, content: MessageContent, trace: Trace, submission_id: str, keeps_received: bool
) -> Identity:
    """`keeps_received` says that no header check can remove Postfix's Received field."""
    fields = content.fields()

    def fingerprint(*marks: bytes) -> bytes:
        parts = [content.body_sha256, sender.encode(errors="surrogateescape"), *marks]
        return hashlib.sha256(b"\r\n".join(parts)).digest()

    def handles() -> Iterator[Handle]:
        hops, named = trace.hops, [*trace.hops[:1], *trace.before_requeueing]
        for hop in named:
            only_requeued = sum(above.requeued for above in hops if above.depth < hop.depth)
            direct = only_requeued == hop.depth
            proven = hop.queue_id == submission_id or (direct and keeps_received)
            refiltered = not direct and hop is not hops[0]
            yield Handle(fingerprint(hop.queue_id.encode()), hop.arrived, proven, refiltered)
        if not (hops and hops[0].queue_id == submission_id):
            yield Handle(fingerprint(b"", *(field for field in fields if not is_received(field))))
            if submission_id:  # as the milter knew it
                yield Handle(fingerprint(submission_id.encode()))

    queue_id = trace.hops[0].queue_id if trace.hops else submission_id
    queue_ids = frozenset([queue_id, *(hop.queue_id for hop in trace.before_requeueing)])
    return Identity(tuple(handles()), queue_id, queue_ids, submission_id, _labels(fields))


def identify_at_milter(sender: str, content: MessageContent, queue_id: str, now: int) -> Identity:
    """By the queue ID alone, since the message may have no Received field. Postfix's is older."""
    trace = Trace((Hop(queue_id, now, depth=0, requeued=False, fell_back=False),))
    return identify(sender, content, trace, queue_id, keeps_received=True)


def _labels(fields: Sequence[bytes]) -> str:
    words = b"".join(filter(_LABEL.match, fields)).split()  # a filter may fold them anew
    return hashlib.sha256(b"".join(words)).hexdigest()[:16]
