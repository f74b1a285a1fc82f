"""Traces a duplicate to one of the windows in which no mail system can prevent it."""

import re
from dataclasses import dataclass

from tools.soak import faults
from tools.soak.evidence import BOUNCE
from tools.soak.scene import LEGACY

UNRECORDED = 'a kill between "queued" and our record'
UNKNOWN_OUTCOME = "a fallback after an unknown outcome"
UNSEEN_250 = "a client that never saw its 250"

# How long before and after a copy was queued a fault may have struck. Dates count whole seconds.
_BEFORE, _AFTER = 1, 3
_POSTFIX = (faults.SENDING_POSTFIX, faults.RECEIVING_POSTFIX)
_LOSE_ANSWER = (faults.BRIDGE, faults.MILTER, faults.RECEIVING_POSTFIX, faults.CUT, faults.FLAP)


@dataclass(frozen=True)
class Witnesses:
    faults: list
    recorded: set  # queue IDs at the receiver that the bridge logged, and so had recorded
    deferred: set  # of recipient and key; the next request must have a new key
    handed_over: dict  # the reason that the transport gave, by recipient and new queue ID

    @classmethod
    def of(cls, scene, record):
        accepted = r"(?m)^(\w+): to=.* status=accepted"
        deferred = r"(?m)^\w+: to=<(\S+)>.* key=(\w+),.* status=deferred"
        handed_over = r"to=<(\S+)>.* handed to SMTP as (\w+): (.*)"
        return cls(
            record,
            set(re.findall(accepted, scene.receiver.bridge.output())),
            set(re.findall(deferred, scene.receiver.bridge.output())),
            {(to, id_): why for to, id_, why in re.findall(handed_over, scene.sender.log())},
        )

    def fault_near(self, kinds, moment, until=None):
        for fault in self.faults:
            near = fault.struck >= moment - _BEFORE and fault.began <= (until or moment) + _AFTER
            if near and fault.kind in kinds:
                return fault
        return None


def explain(message, recipient, first, second, witnesses):
    """The window and its evidence, or None. `second` arrived after `first`."""
    if first.submission != second.submission:
        answer = message.answers[min(first.submission, second.submission)]
        return (UNSEEN_250, f"the submitter got {answer}") if answer != "250" else None
    if not (suspect := _suspect(message, recipient, first, second, witnesses)):
        return None
    window, sign, fault = suspect
    return (window, f"{sign}; {fault}") if fault else None


def _suspect(message, recipient, first, second, witnesses):
    """The window that the trace fields point to, and the fault that opened it, if any did."""
    near = witnesses.fault_near
    if (first.path == BOUNCE) != (second.path == BOUNCE):
        return None
    if first.arrival and first.arrival.id == second.arrival.id:
        restarted = not recipient.endswith(LEGACY)
        fault = restarted and near([faults.RECEIVING_POSTFIX], first.written)
        return UNSEEN_250, f"Postfix wrote {first.arrival.id} to the mailbox twice", fault
    if first.origin.id != second.origin.id:
        submitted = min(first.origin.at, second.origin.at)
        fault = message.by_sendmail and near([faults.SENDING_POSTFIX], submitted)
        return UNSEEN_250, f"pickup queued {first.origin.id} and {second.origin.id}", fault
    if first.key and second.key:
        lost = next((c for c in (first, second) if c.arrival.id not in witnesses.recorded), None)
        if not lost:
            return None
        keys = "one key" if first.key == second.key else "a new key, as the repeat was deferred"
        if first.key != second.key and (recipient, lost.key) not in witnesses.deferred:
            return None
        sign = f"the bridge never logged {lost.arrival.id}; {keys}"
        if fault := near([faults.BRIDGE], lost.arrival.at):
            return UNRECORDED, sign, fault
        return UNSEEN_250, sign, near([faults.RECEIVING_POSTFIX], lost.arrival.at)
    if first.key or second.key:
        posted, relayed = (first, second) if first.key else (second, first)
        if not relayed.fallback:
            return None
        reason = witnesses.handed_over.get((recipient, relayed.fallback.id))
        # The transport's answer, and with it the reason, is lost if a fault meets the handover.
        expired = reason is None or "throughout the fallback window" in reason
        fault = (
            expired
            and posted.arrival.at <= relayed.fallback.at
            and near(_LOSE_ANSWER, posted.arrival.at)
        )
        return UNKNOWN_OUTCOME, f"posted as {posted.key}, then {relayed.fallback.id}", fault
    if bool(first.fallback) != bool(second.fallback):
        return None
    if first.fallback != second.fallback:
        sign = f"handed to SMTP as {first.fallback.id} and {second.fallback.id}"
        handed = min(first.fallback.at, second.fallback.at)
        if fault := near([faults.MILTER], handed):
            return UNRECORDED, sign, fault
        return UNSEEN_250, sign, near([faults.SENDING_POSTFIX], handed)
    if first.path == BOUNCE:  # Postfix notes a failure long before it may write the report
        fault = near([faults.SENDING_POSTFIX], first.origin.at, until=first.written)
        return UNSEEN_250, "Postfix reported it twice", fault
    return UNSEEN_250, "Postfix's SMTP client sent it twice", near(_POSTFIX, first.arrival.at)
