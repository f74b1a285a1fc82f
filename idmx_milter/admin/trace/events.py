"""What one line of the log says of a message.

Strangers choose addresses, header fields and SMTP replies. So each pattern is anchored, and steps
over a quoted local part as a whole: no such text can pass for a field of the line.
"""

import enum
import ipaddress
import re
from collections.abc import Callable
from typing import NamedTuple

from idmx_milter.admin.trace.log import Line
from idmx_milter.postfix.settings import names


class Kind(enum.StrEnum):
    SUBMITTED = "submitted"  # to smtpd or pickup
    IDENTIFIED = "identified"  # by its Message-ID
    ACTIVE = "active"  # the queue manager has taken it up
    RECEIVED = "received"  # by the bridge
    DELIVERED = "delivered"
    DEFERRED = "deferred"
    REFUSED = "refused"
    DISCARDED = "discarded"
    TURNED_AWAY = "turned_away"  # for now, and without being queued
    HELD = "held"
    EXPIRED = "expired"
    REQUEUED = "requeued"
    DELETED = "deleted"
    REMOVED = "removed"  # by the queue manager, which is done with it
    NOTE = "note"


class Event(NamedTuple):
    line: Line
    queue_id: str  # empty if it never had one
    kind: Kind
    text: str = ""  # the answer, or else what happened
    sender: str | None = None
    recipient: str = ""
    of_whole_message: bool = False  # although it names one recipient
    alias: str = ""  # the address that became `recipient`
    message_id: str = ""
    peer: str = ""  # the client or the relay
    over_idmx: bool = False
    earlier_id: str = ""  # the queue ID that Postfix says it had before
    next_id: str = ""  # the queue ID that a program of this site says it has now
    receipt: str = ""  # the id under which both sides know the delivery
    signer: str = ""
    request_id: str = ""

    @property
    def agent(self) -> str:
        return self.line.program.rpartition("/")[2]

    @property
    def is_fallback(self) -> bool:
        return self.over_idmx and bool(self.next_id)


_ADDRESS = r'(?:"(?:[^"\\]|\\.)*+"|[^"\\>])*+'
_QUEUE_ID = r"[0-9A-F]{6,}|[0-9A-Za-z]{11,}"  # short, or long
_PREFIX = re.compile(rf"(?:(?P<queue_id>{_QUEUE_ID})|NOQUEUE): |(?=proxy-reject: )")
_CLIENT = re.compile(
    r"client=(?P<peer>[^\s,]+)(?:, sasl_method=\S+, sasl_username=(?P<login>.*?))?"
    r"(?:, sasl_sender=\S*)?(?:, orig_queue_id=(?P<earlier>\w+))?(?:, orig_client=\S+)?"
)
_PICKUP = re.compile(rf"uid=(?P<uid>\d+) from=<(?P<sender>{_ADDRESS})>(?: orig_id=(?P<was>\w+))?")
_ACTIVE = re.compile(rf"from=<(?P<sender>{_ADDRESS})>, (?:size=|status=(?P<expired>.*))")
_DELIVERY = re.compile(
    rf"to=<(?P<to>{_ADDRESS})>, (?:orig_to=<(?P<alias>{_ADDRESS})>, )?(?:relay=(?P<relay>\S+), )?"
    r"(?:\w+=\S+, )*?status=(?P<status>\w+) \((?P<answer>.*?)\)?"  # syslog cuts a long line
)
_VERDICT = re.compile(r"(?:milter-|proxy-)?(?P<action>reject|discard|hold|redirect|filter): ")
_ENVELOPE = re.compile(
    rf"(?P<what>.*); from=<(?P<sender>{_ADDRESS})>(?: to=<(?P<to>{_ADDRESS})>)?"
    r"(?: proto=\w+)?(?: helo=<[^<>]*>)?(?: sasl_\w+=\S*)*(?P<why>: .*)?"
)
_TEMPORARY = re.compile(r"[A-Z-]+(?: from \S+)?: 4")
_ORIGIN = (
    r"client=(?P<peer>\[[^\]]*\])(?:, signer=(?P<signer>[^\s,]+), key=(?P<key>.*?))?"
    r", request_id=(?P<request>[\w-]+)"
)
_RECEPTION = re.compile(
    rf"to=<(?P<to>{_ADDRESS})>, from=<(?P<sender>{_ADDRESS})>, {_ORIGIN}, (?:\w+=\S+, )*?"
    r"status=(?P<status>\w+) \((?P<answer>.*?)\)?"
)
_REQUEST = re.compile(rf"(?P<status>reject|replay): {_ORIGIN}: (?P<answer>.*)")
_NOTIFICATION = re.compile(r"sender [a-z -]+ notification: \w+")
_HANDED_OVER = re.compile(r"250 2\.0\.0 handed to SMTP as (\w+): ")
# What Postfix and the transport put around the receiver's answer.
_WRAPPING = re.compile(r"^host \S+ said: |(?: \[idmx:\w+\])? \(in reply to [\w ]+\)$")
_IDMX_RECEIPT = re.compile(r", id ([\w-]+)$")
_QUEUED_AS = re.compile(r"\b(?:queued|forwarded) as ([\w-]+)$")
_DROPPED = re.compile(r"250 [\d.]+ Ok, discarded\b")  # as Amavis says it
_PEER_ADDRESS = re.compile(r"\[([0-9a-fA-F.:]+)\]")
_SITE_NETWORKS = tuple(
    map(
        ipaddress.ip_network,
        ("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "::1/128", "fc00::/7"),
    )
)
_DELIVERY_KINDS = {
    "sent": Kind.DELIVERED,
    "deferred": Kind.DEFERRED,
    "bounced": Kind.REFUSED,
    "refused": Kind.REFUSED,
}
_RECEPTION_KINDS = {
    "accepted": Kind.RECEIVED,
    "deferred": Kind.TURNED_AWAY,
    "rejected": Kind.REFUSED,
    "reject": Kind.REFUSED,
}
_BY_POSTSUPER = {
    "removed": (Kind.DELETED, "Deleted with postsuper"),
    "requeued": (Kind.REQUEUED, "Requeued with postsuper"),
    "placed on hold": (Kind.HELD, "Put on hold with postsuper"),
    "released from hold": (Kind.NOTE, "Released from hold"),
}


def parse(line: Line) -> Event | None:
    """None for a line of another program, or one that tells nothing of a message."""
    if "/" not in line.program or not (prefix := _PREFIX.match(line.text)):
        return None
    event = Event(line, prefix["queue_id"] or "", Kind.NOTE, line.text[prefix.end() :])
    return _verdict(event) or _READERS.get(event.agent, _delivery)(event)


def is_on_site(peer: str) -> bool:
    """Whether a client or relay may be a filter of ours. A socket or a command has no address."""
    if not (found := _PEER_ADDRESS.search(peer)):
        return True
    try:
        return any(ipaddress.ip_address(found[1]) in network for network in _SITE_NETWORKS)
    except ValueError:
        return False


def _smtpd(event: Event) -> Event | None:
    if not (event.queue_id and (found := _CLIENT.fullmatch(event.text))):
        return None
    login = f", logged in as {found['login']}" if found["login"] else ""
    return event._replace(
        kind=Kind.SUBMITTED,
        text=f"Submitted by {found['peer']} to {event.line.program}{login}",
        peer=found["peer"],
        earlier_id=found["earlier"] or "",
    )


def _pickup(event: Event) -> Event | None:
    if not (found := _PICKUP.fullmatch(event.text)):
        return None
    was = found["was"] or ""
    text = (
        f"Queued again; it was {was}" if was else f"Submitted with sendmail by uid {found['uid']}"
    )
    return event._replace(kind=Kind.SUBMITTED, text=text, sender=found["sender"], earlier_id=was)


def _cleanup(event: Event) -> Event | None:
    name, _, value = event.text.partition("=")
    if name != "message-id":
        return None
    return event._replace(kind=Kind.IDENTIFIED, text="", message_id=value)


def _qmgr(event: Event) -> Event | None:
    if event.text == "removed":
        return event._replace(kind=Kind.REMOVED, text="")
    if not (found := _ACTIVE.match(event.text)):
        return _delivery(event)
    if found["expired"]:
        return event._replace(kind=Kind.EXPIRED, text="Expired, and returned to the sender")
    return event._replace(kind=Kind.ACTIVE, text="", sender=found["sender"])


def _postsuper(event: Event) -> Event | None:
    if event.text not in _BY_POSTSUPER:
        return None
    kind, text = _BY_POSTSUPER[event.text]
    return event._replace(kind=kind, text=text)


def _bounce(event: Event) -> Event | None:
    return event._replace(text=f"Sent a {event.text}") if _NOTIFICATION.match(event.text) else None


def _bridge(event: Event) -> Event | None:
    if not (found := _RECEPTION.fullmatch(event.text) or _REQUEST.fullmatch(event.text)):
        return None
    kind = _RECEPTION_KINDS.get(found["status"], Kind.NOTE)
    envelope = _ENVELOPE.fullmatch(found["answer"]) if found["status"] == "reject" else None
    addresses = (envelope or found).groupdict()
    if found["status"] == "reject" and found["answer"].startswith(("429", "5")):
        kind = Kind.TURNED_AWAY
    return event._replace(
        kind=kind,
        text=addresses.get("what") or found["answer"],
        sender=addresses.get("sender"),
        recipient=addresses.get("to") or "",
        peer=found["peer"],
        over_idmx=True,
        receipt=found["key"] or "",
        signer=found["signer"] or "",
        request_id=found["request"],
    )


def _verdict(event: Event) -> Event | None:
    """Of a restriction, a header check, a milter or a proxy filter."""
    if event.agent not in ("smtpd", "cleanup") or not (verdict := _VERDICT.match(event.text)):
        return None
    rest = event.text[verdict.end() :]
    found = _ENVELOPE.fullmatch(rest)
    refusal = Kind.TURNED_AWAY if _TEMPORARY.match(rest) else Kind.REFUSED
    kind = {"reject": refusal, "discard": Kind.DISCARDED, "hold": Kind.HELD}.get(verdict["action"])
    text = found["what"] + (found["why"] or "") if found else rest
    if not (event.queue_id or kind in (refusal, Kind.DISCARDED)):
        return None  # the message goes on, under a queue ID that this line lacks
    return event._replace(
        kind=kind or Kind.NOTE,
        text=text if kind else verdict[0] + text,
        sender=found["sender"] if found else None,
        recipient=(found["to"] or "") if found else "",
        of_whole_message=not (kind is refusal and rest.startswith("RCPT ")),
    )


def _delivery(event: Event) -> Event | None:
    if not (event.queue_id and (found := _DELIVERY.fullmatch(event.text))):
        return None
    relay, answer = found["relay"] or "", found["answer"]
    kind, next_id = _DELIVERY_KINDS.get(found["status"], Kind.NOTE), None
    by_transport = f"[{names.LANES}/" in relay
    if over_idmx := kind is not Kind.NOTE and (by_transport or event.agent == "milter"):
        next_id, answer = _HANDED_OVER.match(answer), _WRAPPING.sub("", answer)
        receipt = _IDMX_RECEIPT.search(answer)
    elif kind is Kind.DELIVERED and (event.agent == "discard" or _DROPPED.match(answer)):
        kind, receipt = Kind.DISCARDED, None
    else:
        receipt = _QUEUED_AS.search(answer) if kind is Kind.DELIVERED else None
        next_id = receipt if is_on_site(relay) else None
    return event._replace(
        kind=kind,
        text=answer,
        recipient=found["to"],
        alias=found["alias"] or "",
        peer=relay,
        over_idmx=over_idmx,
        next_id=next_id[1] if next_id else "",
        receipt=receipt[1] if receipt else "",
    )


_READERS: dict[str, Callable[[Event], Event | None]] = {
    "smtpd": _smtpd,
    "pickup": _pickup,
    "cleanup": _cleanup,
    "qmgr": _qmgr,
    "postsuper": _postsuper,
    "bounce": _bounce,
    "bridge": _bridge,
}
