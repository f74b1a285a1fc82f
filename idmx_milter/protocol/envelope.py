"""The envelope, first part of a delivery (delivery §3)."""

from dataclasses import dataclass

from idmx_milter.protocol import documents
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.mailbox import Mailbox


@dataclass(frozen=True, slots=True)
class Fault:
    pointer: str  # RFC 6901
    detail: str


class EnvelopeError(ValueError):
    def __init__(self, faults: list[Fault]) -> None:
        first = faults[0]
        more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
        super().__init__(f"envelope{first.pointer}: {first.detail}{more}")
        self.faults = faults


@dataclass(frozen=True, slots=True)
class Envelope:
    sender: Mailbox | None
    recipients: tuple[Mailbox, ...]

    @property
    def domain(self) -> Domain:
        return self.recipients[0].domain

    def encode(self) -> bytes:
        sender = None if self.sender is None else str(self.sender)
        return documents.encode({"from": sender, "to": [str(to) for to in self.recipients]})

    @classmethod
    def parse(cls, data: bytes, max_recipients: int) -> "Envelope":
        """Raises EnvelopeError with every fault, not only the first."""
        try:
            document = documents.decode_object(data)
        except ValueError as error:
            raise EnvelopeError([Fault("", str(error))]) from None
        faults: list[Fault] = []
        sender = None
        if "from" not in document:
            faults.append(Fault("/from", "is required: a mailbox, or null"))
        elif document["from"] is not None:
            sender = _mailbox(document["from"], "/from", faults)
        recipients = _recipients(document.get("to"), max_recipients, faults)
        if faults:
            raise EnvelopeError(faults)
        return cls(sender, recipients)


def _recipients(listed: object, limit: int, faults: list[Fault]) -> tuple[Mailbox, ...]:
    if not isinstance(listed, list) or not 1 <= len(listed) <= limit:
        faults.append(Fault("/to", f"must be an array of 1 to {limit} mailboxes"))
        return ()
    seen: dict[Mailbox, None] = {}
    for index, value in enumerate(listed):
        pointer = f"/to/{index}"
        mailbox = _mailbox(value, pointer, faults)
        if mailbox is None:
            continue
        if mailbox in seen:
            faults.append(Fault(pointer, "is listed twice"))
        elif seen and mailbox.domain != next(iter(seen)).domain:
            faults.append(Fault(pointer, "is in another domain than the first recipient"))
        seen[mailbox] = None
    return tuple(seen)


def _mailbox(value: object, pointer: str, faults: list[Fault]) -> Mailbox | None:
    if not isinstance(value, str):
        faults.append(Fault(pointer, "must be a string"))
        return None
    try:
        return Mailbox.parse(value)
    except ValueError as error:
        faults.append(Fault(pointer, str(error)))
        return None
