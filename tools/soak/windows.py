"""Traces a duplicate to a window that docs/delivery.md names, or to Postfix alone."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from tools.soak import faults
from tools.soak.evidence import BOUNCE, MILTER
from tools.soak.logs import moment, whole
from tools.soak.messages import PAUSED
from tools.soak.scene import FALLBACK_WINDOW, LEGACY, SLOW_ANSWER

UNRECORDED = 'a kill between "queued" and our record'
UNKNOWN_OUTCOME = "a fallback after an unknown outcome"
UNSEEN_250 = "a client that never saw its 250"
LEDGER_LOST = "the ledger lost, and the request not the same again"
NO_ROUTE = "Postfix retried it while it had no route of ours"
POSTFIX_ALONE = "Postfix stopped in a step that is not ours"

# How long before and after a copy was queued a fault may have struck. Dates count whole seconds.
_BEFORE, _AFTER = 1, 3
_DNS = (faults.DNS, faults.SLOW_DNS)
_DNS_WAIT = 15  # for the key and the client's name, at the resolver's default timeout
_POSTFIX = (faults.SENDING_POSTFIX, faults.RECEIVING_POSTFIX)
_LOSE_ANSWER = (
    faults.BRIDGE,
    faults.MILTER,
    faults.RECEIVING_POSTFIX,
    faults.CUT,
    faults.FLAP,
    faults.LOST_ANSWERS,
    faults.SILENCE,
)


@dataclass(frozen=True)
class Witnesses:
    faults: list
    recorded: set  # queue IDs at the receiver that the bridge logged, and so had recorded
    deferred: set  # of recipient and key; the next request must have a new key
    handed_over: dict  # the reason that the transport gave, by recipient and new queue ID
    taken: dict = field(default_factory=dict)  # by queue ID, when the queue manager took it up
    posted: set = field(default_factory=set)  # of recipient and key, whatever the result
    fallback_window: float = FALLBACK_WINDOW

    @classmethod
    def of(cls, scene, record):
        accepted = r"(?m)^(\w+): to=.* status=accepted"
        posted = r"(?m)^\w+: to=<(\S+)>.* key=(\w+),"
        deferred = f"{posted}.* status=deferred"
        handed_over = r"to=<(\S+)>.* handed to SMTP as (\w+): (.*)"
        bridge, postfix = whole(scene.log_of("bridge")), whole(scene.sender.maillog)
        taken = defaultdict(list)
        for stamp, id_ in re.findall(r"(?m)^(.{15}) .*: (\w+): from=.*\(queue active\)$", postfix):
            taken[id_].append(moment(stamp))
        return cls(
            record,
            set(re.findall(accepted, bridge)),
            set(re.findall(deferred, bridge)),
            {(to, id_): why for to, id_, why in re.findall(handed_over, postfix)},
            taken,
            set(re.findall(posted, bridge)),
            scene.fallback_window,
        )

    def fault_near(self, kinds, at, until=None):
        for fault in self.faults:
            near = fault.ended >= at - _BEFORE and fault.began <= (until or at) + _AFTER
            if near and fault.is_one_of(kinds):
                return fault
        return None

    def in_bridge_since(self, copy):
        """While DNS is slow or down, a request lies in the bridge before Postfix sees it."""
        queued = copy.arrival.at
        earliest = max(copy.origin.at, queued - _DNS_WAIT)
        dns = (fault for fault in self.faults if fault.kind in _DNS)
        return earliest if any(f.began <= queued and f.mended >= earliest for f in dns) else queued

    def answer_lost(self, message, copy):
        _, until = _queueing(message, copy)
        return self.fault_near(_LOSE_ANSWER, self.in_bridge_since(copy), until)

    def unheard(self, message, copy):
        """The fault that kept a request's result from the sending Postfix."""
        queueing = _queueing(message, copy)
        stop = self.fault_near([faults.SENDING_POSTFIX], *queueing)
        return self.answer_lost(message, copy) or stop or self.ledger_lost(*queueing)

    def ledger_lost(self, since, until):
        for fault in self.faults:
            meanwhile = fault.ended >= since - _BEFORE and fault.began <= until + _BEFORE
            if meanwhile and fault.is_one_of((faults.LEDGER, faults.EMPTIED)):
                return fault
        return None

    def no_route(self, copy, since):
        """The fault that left Postfix without our route when it took this copy from its queue."""
        times = [at for at in self.taken.get(copy.departure.id, ()) if at <= copy.arrival.at]
        if not times:
            return None
        taken = times[-1]
        for fault in self.faults:
            relearning = _AFTER if fault.kind == faults.BLACKOUT else 0  # the routes are lost too
            if not fault.overlaps(taken - relearning, taken + 1):
                continue
            if fault.is_one_of([faults.POLICY]):
                return fault
            too_long = taken + 1 >= fault.began + self.fallback_window
            if fault.is_one_of([faults.MILTER]) and (too_long or self.ledger_lost(since, taken)):
                return fault
        return None


def explain(message, recipient, first, second, witnesses):
    """The window and its evidence, or None. `second` arrived after `first`."""
    if first.submission != second.submission:
        answer = message.answers[min(first.submission, second.submission)]
        return (UNSEEN_250, f"the submitter got {answer}") if answer != "250" else None
    for suspect in (_suspect, _forgotten_request):
        window, sign, fault = suspect(message, recipient, first, second, witnesses) or [None] * 3
        if fault:
            return window, f"{sign}; {fault}"
    return None


def _queueing(message, copy):
    """From when to when the receiver was taking it."""
    return copy.arrival.at, copy.arrival.at + (SLOW_ANSWER if message.kind == PAUSED else 0)


def _forgotten_request(message, recipient, first, second, witnesses):
    if first.key == second.key or BOUNCE in (first.path, second.path):
        return None
    earlier, later = sorted((first, second), key=lambda copy: (copy.arrival.at, not copy.key))
    if not (earlier.key and (why := _not_replayed(message, recipient, earlier, later, witnesses))):
        return None
    in_doubt = witnesses.unheard(message, earlier)
    fault = in_doubt and witnesses.ledger_lost(earlier.arrival.at, later.arrival.at)
    return LEDGER_LOST, f"posted as {earlier.key}, then as {later.key or later.path}: {why}", fault


def _not_replayed(message, recipient, posted, later, witnesses):
    """Why the queue alone did not lead to the same key again, as it should."""
    if later.handovers:
        return witnesses.handed_over.get((recipient, later.handovers[0].id))
    if not later.key:
        return None
    if posted.path != later.path and witnesses.fault_near([faults.MILTER], posted.origin.at):
        return "the milter died before it had noted its Received field"
    domain = recipient.rpartition("@")[2]
    others = (to for to in message.recipients if to != recipient and to.endswith(f"@{domain}"))
    if any(
        ((to, posted.key) in witnesses.posted) != ((to, later.key) in witnesses.posted)
        for to in others
    ):
        return "the request had other recipients"
    return None


def _suspect(message, recipient, first, second, witnesses):
    """The window that the trace fields point to, and the fault that opened it, if any did."""
    near = witnesses.fault_near
    if (first.path == BOUNCE) != (second.path == BOUNCE):
        return None
    if first.arrival and first.arrival.id == second.arrival.id:
        restarted = not recipient.endswith(LEGACY)
        fault = restarted and near([faults.RECEIVING_POSTFIX], first.written)
        return POSTFIX_ALONE, f"Postfix wrote {first.arrival.id} to the mailbox twice", fault
    if first.origin.id != second.origin.id:
        submitted = min(first.origin.at, second.origin.at)
        fault = message.by_sendmail and near([faults.SENDING_POSTFIX], submitted)
        return POSTFIX_ALONE, f"pickup queued {first.origin.id} and {second.origin.id}", fault
    if first.key and second.key:
        lost = next((c for c in (first, second) if c.arrival.id not in witnesses.recorded), None)
        if not lost:
            return None
        keys = "one key" if first.key == second.key else "a new key, as the repeat was deferred"
        if first.key != second.key and (recipient, lost.key) not in witnesses.deferred:
            return None
        sign = f"the bridge never logged {lost.arrival.id}; {keys}"
        if fault := near([faults.BRIDGE], *_queueing(message, lost)):
            return UNRECORDED, sign, fault
        return UNSEEN_250, sign, near([faults.RECEIVING_POSTFIX], *_queueing(message, lost))
    if first.key or second.key:
        posted, relayed = (first, second) if first.key else (second, first)
        if relayed.handovers:
            return _posted_too(message, recipient, posted, relayed, witnesses)
        if relayed.arrival.at <= posted.arrival.at and (
            stop := near(_POSTFIX, *_queueing(message, relayed))
        ):
            return POSTFIX_ALONE, f"Postfix sent {relayed.departure.id}, and retried it", stop
        return _not_routed(message, posted, relayed, witnesses)
    for one, other in zip(first.handovers, second.handovers, strict=False):
        if one != other:
            sign = f"handed to SMTP as {one.id} and {other.id}"
            return _unrecorded(min(one, other, key=lambda hop: hop.at), sign, witnesses)
    if len(first.handovers) != len(second.handovers):  # one was sent, and handed over as well
        until = second.written
        first, second = sorted((first, second), key=lambda copy: len(copy.handovers))
        handover = second.handovers[len(first.handovers)]
        if (recipient, handover.id) not in witnesses.handed_over:
            sign = f"handed to SMTP as {handover.id}, and sent too"
            if lost := witnesses.ledger_lost(handover.at, until):
                return LEDGER_LOST, sign, lost
            if (unrecorded := _unrecorded(handover, sign, witnesses))[2]:
                return unrecorded
    if first.path == BOUNCE:  # Postfix notes a failure long before it may write the report
        fault = near([faults.SENDING_POSTFIX], first.origin.at, until=first.written)
        return POSTFIX_ALONE, "Postfix reported it twice", fault
    return (
        POSTFIX_ALONE,
        "Postfix's SMTP client sent it twice",
        near(_POSTFIX, *_queueing(message, first)),
    )


def _posted_too(message, recipient, posted, relayed, witnesses):
    handover = relayed.handovers[0]
    reason = witnesses.handed_over.get((recipient, handover.id))
    sign = f"posted as {posted.key}, and handed to SMTP as {handover.id}"
    # The transport's answer, and with it the reason, is lost if a fault meets the handover.
    expired = reason is None or "throughout the fallback window" in reason
    in_doubt = witnesses.answer_lost(message, posted)
    if expired and in_doubt and witnesses.in_bridge_since(posted) <= handover.at:
        return UNKNOWN_OUTCOME, sign, in_doubt
    if reason is None and handover.at <= posted.arrival.at:
        return _unrecorded(handover, sign, witnesses)
    return None


def _not_routed(message, posted, relayed, witnesses):
    """Postfix had not heard the request's result, and then chose SMTP by itself."""
    late = posted.path == MILTER and relayed.left_to_queue and "the milter's wait ran out"
    unheard = witnesses.unheard(message, posted) or late
    sign = f"posted as {posted.key} ({unheard}), and sent as {relayed.departure.id}"
    return NO_ROUTE, sign, unheard and witnesses.no_route(relayed, posted.arrival.at)


def _unrecorded(handover, sign, witnesses):
    """Postfix queued the copy for SMTP, and the ledger never said so."""
    if fault := witnesses.fault_near([faults.MILTER], handover.at):
        return UNRECORDED, sign, fault
    return UNSEEN_250, sign, witnesses.fault_near([faults.SENDING_POSTFIX], handover.at)
