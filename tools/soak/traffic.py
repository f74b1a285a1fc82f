"""Numbered messages, and clients that submit them as a mail program would."""

import random
import smtplib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tests.lab import compose
from tools.soak.scene import FLAPPING, LEGACY, REJECTING, SENDER, STEADY

SUBMITTERS = 10
_DOMAINS = {STEADY: 55, LEGACY: 20, FLAPPING: 20, REJECTING: 5}
_RECIPIENT_COUNTS = {1: 80, 2: 12, 4: 8}
_LARGEST_SIZES = {8_000: 900, 100_000: 85, 1_000_000: 14, 5_000_000: 1}
_BY_SENDMAIL = 0.05
_GIVE_UP = 120


@dataclass
class Message:
    number: int
    recipients: list[str]  # no two messages share one
    size: int
    by_sendmail: bool
    answers: list[str] = field(default_factory=list)  # what each submission was told
    refused: bool = False

    @property
    def body(self):
        line = b".%08d " % self.number + b"caf\xc3\xa9 " * 10 + b"\r\n"
        return line * (self.size // len(line) + 1)


def plan_messages(seed, count):
    chance = random.Random(f"{seed} messages")

    def pick(weights):
        return chance.choices(list(weights), list(weights.values()))[0]

    return [
        Message(
            number,
            [f"m{number}-{index}@{pick(_DOMAINS)}" for index in range(pick(_RECIPIENT_COUNTS))],
            chance.randrange(pick(_LARGEST_SIZES)),
            chance.random() < _BY_SENDMAIL,
        )
        for number in range(count)
    ]


def send_all(host, messages, rate):
    """At most `rate` a second, so that faults meet flowing mail."""

    def take_turns(share):
        for message in share:
            began = time.monotonic()
            _submit(host, message)
            time.sleep(max(0, began + SUBMITTERS / rate - time.monotonic()))

    with ThreadPoolExecutor(SUBMITTERS) as pool:
        list(pool.map(take_turns, (messages[n::SUBMITTERS] for n in range(SUBMITTERS))))


def _submit(host, message):
    """Tries until it hears 2xx or 5xx. Each try is marked, so that its copies can be told."""
    sender, deadline = f"alice@{SENDER}", time.monotonic() + _GIVE_UP
    while time.monotonic() < deadline:
        mark = b"X-Submission: %d\r\n" % len(message.answers)
        content = compose(sender, f"soak-{message.number}", message.body, mark)
        try:
            (host.sendmail if message.by_sendmail else host.submit)(message.recipients, content)
        except OSError as error:  # which includes smtplib's
            message.answers.append(repr(error))
            message.refused = isinstance(error, smtplib.SMTPDataError) and error.smtp_code >= 500
            if message.refused:
                return
            time.sleep(0.2)
        else:
            message.answers.append("250")
            return
    raise AssertionError(f"message {message.number} was never taken: {message.answers[-1]}")
