"""The plan of what is sent, which the seed fixes."""

import ipaddress
import random
from dataclasses import dataclass, field

from tools.soak.scene import FLAPPING, LEGACY, REJECTING, SENDER, STEADY

# A recipient's local part begins with its message's kind.
NEW, PAUSED, RESENT, FORGED = "new", "paused", "resent", "forged"
_KINDS = {NEW: 950, PAUSED: 3, RESENT: 17, FORGED: 30}
_DOMAINS = {STEADY: 55, LEGACY: 20, FLAPPING: 20, REJECTING: 5}
_RECIPIENT_COUNTS = {1: 80, 2: 12, 4: 8}
_LARGEST_SIZES = {8_000: 900, 100_000: 85, 1_000_000: 14, 5_000_000: 1}
_PAUSES = (2, 12, 65)
_BY_SENDMAIL = 0.05
_ONE_PERSON_IN = 4  # the other messages come from one program, which is not kept waiting
AUTHOR = f"alice@{SENDER}"
_FORWARDERS = (
    "SRS0=abcd=ZZ=far.test=eve",
    "srs1+x",
    "list-bounces",
    "owner-list",
    "list+bounces-7",
)
_FORGED_SENDERS = (
    *(AUTHOR, AUTHOR, AUTHOR.upper(), f'"alice"@{SENDER}.', "alice", "", "", "list-owner"),
    *(f"{local_part}@{SENDER}" for local_part in _FORWARDERS),
)


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try by the client."""

    answer: str
    began: float = 0
    ended: float = 0


@dataclass
class Message:
    number: int
    recipients: list[str]
    size: int = 0
    by_sendmail: bool = False
    kind: str = NEW
    sender: str = AUTHOR
    pause: float = 0  # seconds before DATA, in the first try
    copies_old_mail: bool = False
    twin: "Message | None" = None  # sent straight after it, with the same content
    is_twin: bool = False
    # Filled in as it is sent:
    attempts: list[Attempt] = field(default_factory=list)
    refused: bool = False
    digest: bytes = b""  # of the body
    copied: str | None = None  # what sort of old message, if one was at hand

    @property
    def answers(self):
        return [attempt.answer for attempt in self.attempts]

    @property
    def client(self):
        """The address that it is submitted from."""
        if self.kind == NEW and self.number % _ONE_PERSON_IN:
            return "127.0.0.1"
        return str(ipaddress.ip_address("127.1.0.0") + self.number)

    @property
    def body(self):
        line = b".%08d " % self.number + b"caf\xc3\xa9 " * 10 + b"\n"
        return line * (self.size // len(line) + 1)


def plan_messages(seed, count, time_scale=1):
    chance = random.Random(f"{seed} messages")

    def pick(weights):
        return chance.choices(list(weights), list(weights.values()))[0]

    def plan(number, kind):
        domains = [pick(_DOMAINS) for _ in range(pick(_RECIPIENT_COUNTS))]
        if kind in (PAUSED, FORGED):
            domains = [chance.choice((STEADY, FLAPPING))]
        recipients = [f"{kind}{number}-{index}@{domain}" for index, domain in enumerate(domains)]
        message = Message(number, recipients, chance.randrange(pick(_LARGEST_SIZES)), kind=kind)
        if kind == PAUSED:
            message.pause = chance.choice(_PAUSES) * time_scale
        elif kind == FORGED:
            message.sender = chance.choice(_FORGED_SENDERS)
            message.copies_old_mail = chance.random() < 0.7
        else:
            message.by_sendmail = chance.random() < (0.5 if kind == RESENT else _BY_SENDMAIL)
            message.copies_old_mail = kind == RESENT
        return message

    messages = []
    while len(messages) < count:
        messages.append(first := plan(len(messages), pick(_KINDS)))
        if first.kind == RESENT and len(messages) < count:
            messages.append(twin := plan(len(messages), RESENT))
            first.twin, twin.is_twin, twin.by_sendmail = twin, True, first.by_sendmail
            if chance.random() < 0.5:
                twin.recipients = first.recipients
    return messages
