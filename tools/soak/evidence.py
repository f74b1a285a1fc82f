"""Reads what became of each recipient from the mailboxes."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime
from email.utils import parsedate_to_datetime

from idmx_milter.outbound.message.mail import POSTED_AS
from tests.lab import Mail

MILTER, TRANSPORT = "IDMX, from the milter", "IDMX, from the transport"
FALLBACK, SMTP, BOUNCE = "SMTP, by fallback", "SMTP", "bounce"

_RETURNED = re.compile(rb"\nContent-Description: Undelivered Message.*?\n\n", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Hop:
    """What a Received field says."""

    id: str
    at: float  # to the second

    def __str__(self):
        return f"{self.id} at {datetime.fromtimestamp(self.at):%T}"


@dataclass(frozen=True, slots=True)
class Copy:
    """A delivered message, or a bounce, for one recipient."""

    path: str
    written: float  # to the mailbox
    submission: int  # which of the client's tries it stems from
    origin: Hop | None = None  # at the sending Postfix
    handovers: tuple[Hop, ...] = ()  # to SMTP, oldest first; each requeue adds one
    key: str | None = None  # the idempotency key
    arrival: Hop | None = None  # at the receiving Postfix
    digest: bytes | None = None  # of the body; a bounce has none
    requeues: tuple[Hop, ...] = ()  # as far as its header shows them
    departure: Hop | None = None  # the last at the sending Postfix, if it left by SMTP
    left_to_queue: bool = False  # by a milter that had posted it, and had no result

    def __str__(self):
        hops = filter(None, (self.origin, *self.handovers, self.arrival))
        return f"{self.path} ({', '.join(map(str, filter(None, (self.key, *hops))))})"


def read_copies(scene):
    """For each message's number and recipient, in the order of arrival."""
    copies = defaultdict(list)
    for host in (scene.receiver, scene.legacy):
        for mail, written in _mailbox(host):
            number, copy = read_copy(mail, written)
            copies[number, mail.recipient].append(copy)
    for mail, written in _mailbox(scene.sender):
        number, copy = read_copy(Mail(_RETURNED.split(mail.raw, maxsplit=1)[1]), written)
        bounce = replace(copy, path=BOUNCE, key=None, arrival=None, digest=None)
        for block in mail.report:
            if block["Action"] == "failed":
                copies[number, block["Final-Recipient"].split()[-1]].append(bounce)
    return {key: sorted(its, key=lambda copy: copy.written) for key, its in copies.items()}


def _mailbox(host):
    for file in (host.maildir / "box" / "new").glob("*"):
        yield Mail(file.read_bytes()), file.stat().st_mtime


def read_copy(mail, written):
    """Returns its message's number too. Received fields that the client wrote do not count."""
    number, submission, old_hops = map(int, mail.fields("X-Submission")[0].split())
    received = mail.fields("Received")
    received = received[: len(received) - old_hops]

    def hops(words):
        return tuple(_hop(field) for field in reversed(received) if words in field)

    posted, handovers = hops(" with IDMX "), hops("from idmx-fallback ")
    if posted:
        path = MILTER if "(postfix-idmx)" in received[-1] else TRANSPORT
    else:
        path = FALLBACK if handovers else SMTP
    return number, Copy(
        path,
        written,
        submission,
        origin=_hop(received[-1]),
        handovers=handovers,
        key=posted[0].id if posted else None,
        arrival=_hop(received[0]),
        digest=hashlib.sha256(mail.body).digest(),
        requeues=tuple(_hop(field) for field in received[:-1] if _is_of_requeue(field)),
        departure=_hop(received[1]) if path == SMTP and len(received) > 1 else None,
        left_to_queue=any(_hop(received[-1]).id in field for field in mail.fields(POSTED_AS)),
    )


def _is_of_requeue(field):
    """For a field above the oldest. After a requeue the milter's may stand in place of pickup's."""
    return "(Postfix, from userid" in field or "(postfix-idmx)" in field


def _hop(field):
    date = parsedate_to_datetime(field.rpartition(";")[2])
    return Hop(re.search(r" id (\w+)", field)[1], date.timestamp())
