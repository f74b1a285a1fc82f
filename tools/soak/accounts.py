"""Gives every recipient its fate, and finds those whose fate is wrong."""

from collections import Counter
from dataclasses import dataclass, field

from tools.soak.evidence import BOUNCE
from tools.soak.scene import REJECTING
from tools.soak.windows import explain

BOUNCED, REFUSED, LOST = "bounced", "refused at submission", "lost"


@dataclass
class Accounts:
    fates: Counter = field(default_factory=Counter)
    duplicates: list[tuple[str, str, str]] = field(default_factory=list)  # to, window, evidence
    problems: list[str] = field(default_factory=list)


def settle(messages, copies, witnesses):
    accounts, unclaimed = Accounts(), dict(copies)
    for message in messages:
        for recipient in message.recipients:
            its = unclaimed.pop(recipient, [])
            fate = _fate(message, its)
            accounts.fates[fate] += 1
            if problem := _problem(message, recipient, its, fate):
                accounts.problems.append(f"{recipient}: {problem}")
            for index, copy in enumerate(its[1:], 1):
                reasons = (explain(message, recipient, c, copy, witnesses) for c in its[:index])
                if reason := next(filter(None, reasons), None):
                    accounts.duplicates.append((recipient, *reason))
                else:
                    accounts.problems.append(f"{recipient}: unexplained duplicate: {its}")
    accounts.problems += [f"{recipient}: never sent to" for recipient in unclaimed]
    return accounts


def _fate(message, copies):
    if message.refused:
        return REFUSED
    if not copies:
        return LOST
    return BOUNCED if copies[0].path == BOUNCE else f"delivered by {copies[0].path}"


def _problem(message, recipient, copies, fate):
    if fate == LOST:
        return f"lost; the submitter got {message.answers}"
    if not all(copy.intact for copy in copies):
        return "the body differs from what was sent"
    rejected = message.refused or any(copy.path == BOUNCE for copy in copies)
    if rejected and not recipient.endswith(f"@{REJECTING}"):
        return f"rejected, although it exists; the submitter got {message.answers}"
    return None
