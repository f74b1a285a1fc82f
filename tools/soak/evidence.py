"""Reads what became of each recipient from the mailboxes."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime

from tests.lab import Mail

MILTER_DOOR, TRANSPORT_DOOR = "IDMX, milter door", "IDMX, transport door"
FALLBACK, SMTP, BOUNCE = "SMTP, by fallback", "SMTP", "bounce"

_RETURNED = re.compile(rb"\nContent-Description: Undelivered Message.*?\n\n", re.DOTALL)


@dataclass(frozen=True)
class Hop:
    """What a Received field says."""

    id: str
    at: float  # to the second


@dataclass(frozen=True)
class Copy:
    """A delivered message, or a bounce, for one recipient."""

    path: str
    written: float  # to the mailbox
    submission: int  # which of the client's tries it stems from
    origin: Hop | None = None  # at the sending Postfix
    fallback: Hop | None = None
    key: str | None = None  # the idempotency key
    arrival: Hop | None = None  # at the receiving Postfix
    intact: bool = True


def read_copies(scene, messages):
    """For each recipient, in the order of arrival."""
    owners = {to: message for message in messages for to in message.recipients}
    copies = defaultdict(list)
    for host in (scene.receiver, scene.legacy):
        for mail, written in _mailbox(host):
            copies[mail.recipient].append(_copy(mail, written, owners.get(mail.recipient)))
    for mail, written in _mailbox(scene.sender):
        returned = Mail(_RETURNED.split(mail.raw, maxsplit=1)[1])
        bounce = replace(_copy(returned, written, None), path=BOUNCE, arrival=None, intact=True)
        for block in mail.report:
            if block["Action"] == "failed":
                copies[block["Final-Recipient"].split()[-1]].append(bounce)
    return {to: sorted(its, key=lambda copy: copy.written) for to, its in copies.items()}


def _mailbox(host):
    for file in (host.maildir / "box" / "new").glob("*"):
        yield Mail(file.read_bytes()), file.stat().st_mtime


def _copy(mail, written, message):
    received = mail.fields("Received")

    def hop(words):
        return next((_hop(field) for field in received if words in field), None)

    posted, fallback = hop(" with IDMX "), hop("from idmx-fallback ")
    if mail.by_idmx:
        path = MILTER_DOOR if "(postfix-idmx)" in received[-1] else TRANSPORT_DOOR
    else:
        path = FALLBACK if fallback else SMTP
    return Copy(
        path,
        written,
        submission=int(mail.fields("X-Submission")[0]),
        origin=_hop(received[-1]),
        fallback=fallback,
        key=posted and posted.id,
        arrival=_hop(received[0]),
        intact=message is not None and mail.body == message.body.replace(b"\r\n", b"\n"),
    )


def _hop(field):
    date = parsedate_to_datetime(field.rpartition(";")[2])
    return Hop(re.search(r" id (\w+)", field)[1], date.timestamp())
