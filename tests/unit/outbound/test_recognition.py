"""Which messages are taken for one that the ledger knows."""

from pathlib import Path

import pytest

from idmx_milter.outbound.delivery import events
from idmx_milter.outbound.delivery.machine import apply
from idmx_milter.outbound.delivery.recognition import is_same_message, new_delivery
from idmx_milter.outbound.message.content import MessageContent
from idmx_milter.outbound.message.identity import identify
from idmx_milter.outbound.message.trace import read_trace

POSTFIX_UID, BOB = 101, "bob@b.test"
USUAL = "Message-ID: <1@a.test>\r\nSubject: x\r\n"
PENDING, FINISHED = "while it is pending", "also once it is finished"


def hop(queue_id, second=0, host="mx.a.test"):
    """Queue IDs that start with R are those of `postsuper -r`."""
    date = f"Thu, 31 Dec 2026 12:00:{second:02} +0000"
    if queue_id.startswith("R"):
        way = f"by {host} (Postfix, from userid {POSTFIX_UID})\r\n\t"
    else:
        way = f"from x (x [127.0.0.1])\r\n\tby {host} (Postfix) with ESMTP "
    return f"Received: {way}id {queue_id}; {date}\r\n"


def message(*hops, ident="", fields=USUAL, checks=False):
    content = MessageContent(Path())
    received = "".join(each if ":" in each else hop(each) for each in hops)
    content.feed(f"{received}{fields}\r\nHello.\r\n".encode())
    content.finish()
    trace = read_trace(content.fields(), POSTFIX_UID)
    return identify("alice@a.test", content, trace, ident, keeps_received=not checks)


def recognised(first, second, queued=True):
    pending = apply(
        new_delivery(first, "", "b.test", queued), events.Brought([BOB], first.queue_id, 0)
    )
    ended = apply(pending, events.Expired([BOB]))
    finished = apply(ended, events.Reported(ended.recipients, first.queue_id))
    handles = [handle for handle in second.handles if handle.fingerprint == pending.fingerprint]
    for delivery, verdict in ((finished, FINISHED), (pending, PENDING)):
        if any(is_same_message(delivery, second, handle, [BOB]) for handle in handles):
            return verdict
    return None


RESENT = "Resent-To: carol@b.test\r\n" + USUAL
CASES = {
    "a retry": (message("A"), message("A"), FINISHED),
    "a new myhostname": (message("A"), message(hop("A", host="new.a.test")), FINISHED),
    "requeued twice": (message("A"), message("R2", "R1", "A"), FINISHED),
    "requeued through a filter": (
        message("A", ident="A"),
        message("F", "R", "A", ident="F"),
        PENDING,
    ),
    "header checks that leave Received": (
        message("A", ident="A", checks=True),
        message("R", "A", ident="A", checks=True),
        FINISHED,
    ),
    "header checks that were added": (message("A"), message("A", checks=True), PENDING),
    "no Received": (message(ident="A", checks=True), message(ident="A", checks=True), FINISHED),
    "no Received and no ident, so perhaps a twin": (
        message(checks=True),
        message(checks=True),
        PENDING,
    ),
    "a reused queue ID": (message("A", ident="A"), message(hop("A", second=1), ident="A"), None),
    "sent again": (message("A"), message("B", "A"), None),
    "sent again twice, with an old requeue": (message("B", "R", "A"), message("C", "R", "A"), None),
    "sent again after its requeue was seen": (message("R", "A"), message("B", "R", "A"), None),
    "a twin without Received": (
        message(ident="A", checks=True),
        message(ident="B", checks=True),
        None,
    ),
    "a copy whose own Received is stripped": (
        message("A", ident="A", checks=True),
        message("A", ident="B", checks=True),
        None,
    ),
    "the same by sendmail": (
        message("A", checks=True),
        message("A", fields=RESENT, checks=True),
        None,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_at_the_transport(name):
    first, second, expected = CASES[name]
    assert recognised(first, second) == expected


@pytest.mark.parametrize(
    ("brought", "expected"),
    [
        (message(hop("A", second=0), ident="A"), FINISHED),  # the session began long before
        (message(ident="A", checks=True), FINISHED),
        (message("OLD", ident="A", checks=True), FINISHED),
        (message(hop("A", second=51), ident="A"), None),
        (message(ident="A", checks=True, fields="Message-ID: <2@a.test>\r\n"), None),
    ],
)
def test_after_the_milter(brought, expected):
    at_the_milter = message(hop("A", second=50), ident="A")
    assert recognised(at_the_milter, brought, queued=False) == expected
