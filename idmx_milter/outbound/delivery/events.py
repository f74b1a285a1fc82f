"""What can happen to a delivery. Recipients are named by their address."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from idmx_milter.outbound.delivery.state import Recipient, Request
from idmx_milter.protocol.outcome import Outcome
from idmx_milter.protocol.schedule import Schedule


@dataclass(frozen=True, slots=True)
class Timing:
    """All that the length of a wait depends on."""

    schedule: Schedule
    began: float  # when the attempt began
    now: float
    chance: float  # from 0 to 1, for the jitter


@dataclass(frozen=True, slots=True)
class Brought:
    """Postfix has shown the message to the milter or the transport."""

    names: Sequence[str]
    queue_id: str
    now: float


@dataclass(frozen=True, slots=True)
class Assessed:
    required: bool  # see Delivery.required


@dataclass(frozen=True, slots=True)
class RequestOpened:
    request: Request
    head: bytes
    now: float


@dataclass(frozen=True, slots=True)
class Posting:
    """It is stored before the POST, so that a crash leaves the request in doubt."""

    key: str
    authority: str
    peer: tuple[str, int, str]


@dataclass(frozen=True, slots=True)
class NotTaken:
    """Proof that this POST delivered nothing: no connection, or a refusal of the whole request."""

    key: str


@dataclass(frozen=True, slots=True)
class Attempted:
    """How a real attempt ended, with or without an answer."""

    outcomes: Mapping[str, Outcome]
    timing: Timing
    outage: str = ""  # see Delivery.outage


@dataclass(frozen=True, slots=True)
class NotAttempted:
    """Something on this host was in the way."""

    names: Sequence[str]
    dsn: str
    text: str
    timing: Timing


@dataclass(frozen=True, slots=True)
class Expired:
    names: Sequence[str]


@dataclass(frozen=True, slots=True)
class LeftToSmtp:
    names: Sequence[str]
    reason: str


@dataclass(frozen=True, slots=True)
class HandedOver:
    names: Sequence[str]
    queue_id: str  # of the copy that Postfix sends by SMTP


@dataclass(frozen=True, slots=True)
class HandOverFailed:
    names: Sequence[str]
    cause: str
    timing: Timing


@dataclass(frozen=True, slots=True)
class Reported:
    """Postfix has been told this of these recipients."""

    heard: Mapping[str, Recipient]
    queue_id: str


@dataclass(frozen=True, slots=True)
class FoundInQueue:
    queue_id: str


@dataclass(frozen=True, slots=True)
class LeftQueue:
    """Postfix no longer brings the message: it was deleted, or has another route."""


Event = (
    Brought
    | Assessed
    | RequestOpened
    | Posting
    | NotTaken
    | Attempted
    | NotAttempted
    | Expired
    | LeftToSmtp
    | HandedOver
    | HandOverFailed
    | Reported
    | FoundInQueue
    | LeftQueue
)
