"""Gives every recipient its fate, and finds those whose fate is wrong."""

from collections import Counter
from dataclasses import dataclass, field

from tools.soak.evidence import BOUNCE
from tools.soak.messages import FORGED
from tools.soak.scene import REJECTING, STEADY
from tools.soak.windows import explain

BOUNCED, REFUSED, LOST = "bounced", "refused at submission", "lost"
_ENOUGH_TO_TELL = 200  # a few may all meet one fault


@dataclass
class Accounts:
    fates: Counter = field(default_factory=Counter)
    requeued: int = 0
    duplicates: list[tuple[str, str, str]] = field(default_factory=list)  # to, window, evidence
    problems: list[str] = field(default_factory=list)


def settle(messages, copies, witnesses):
    accounts, unclaimed = Accounts(), dict(copies)
    for message in messages:
        for recipient in message.recipients:
            its = unclaimed.pop((message.number, recipient), [])
            fate = _fate(message, its)
            accounts.fates[fate] += 1
            accounts.requeued += any(copy.requeues for copy in its)
            if problem := _problem(message, recipient, its, fate):
                accounts.problems.append(f"{recipient}: {problem}")
            for index, copy in enumerate(its[1:], 1):
                reasons = (explain(message, recipient, c, copy, witnesses) for c in its[:index])
                if reason := next(filter(None, reasons), None):
                    accounts.duplicates.append((recipient, *reason))
                else:
                    listed = "; ".join(map(str, its))
                    accounts.problems.append(f"{recipient}: unexplained duplicate: {listed}")
    accounts.problems += [
        f"{to}: got message {number}, which was not for it" for number, to in unclaimed
    ]
    return accounts


def stood_aside(messages, copies):
    """A product that sends all mail by SMTP loses none, and must not pass for that."""
    its = [
        copy
        for message in messages
        if message.kind != FORGED
        for to in message.recipients
        if to.endswith(f"@{STEADY}")
        for copy in copies.get((message.number, to), ())
    ]
    if len(its) >= _ENOUGH_TO_TELL and not any(copy.key for copy in its):
        yield f"none of the last {len(its):,} messages for {STEADY} went by IDMX"


def _fate(message, copies):
    if message.refused:
        return REFUSED
    if not copies:
        return LOST
    return BOUNCED if copies[0].path == BOUNCE else f"delivered by {copies[0].path}"


def _problem(message, recipient, copies, fate):
    if fate == LOST:
        return f"lost; the submitter got {message.answers}"
    if message.kind == FORGED and any(copy.key for copy in copies):
        return f"signed, although a stranger sent it as <{message.sender}>"
    if (
        message.refused
        and copies
        and all(copy.submission == len(message.answers) - 1 for copy in copies)
    ):
        return "refused, and yet delivered or bounced"
    if any(copy.path != BOUNCE and copy.digest != message.digest for copy in copies):
        return "the body differs from what was sent"
    rejected = message.refused or any(copy.path == BOUNCE for copy in copies)
    if rejected and not recipient.endswith(f"@{REJECTING}"):
        return f"rejected, although it exists; the submitter got {message.answers}"
    return None
