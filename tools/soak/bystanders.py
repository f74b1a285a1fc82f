"""Finds clients and other mail that have suffered for a fault of ours."""

import re

from tools.soak import faults
from tools.soak.logs import moment
from tools.soak.scene import FLAPPING, IDMX_DOMAINS, LEGACY, STEADY

_DEFERRAL = re.compile(r"(?m)^(.{15}) \S+ postfix/.* to=<\S+?@([^>@]+)>.* status=deferred \((.*)")
_NO_DNS = "Name service error"
_MOODY = f"@{FLAPPING}>: Recipient address rejected: Access denied"
_RECEIVER_GONE = re.compile(rf"(connect to|lost connection with) mx\.{re.escape(STEADY)}\[")


def refused_clients(messages, record):
    """A try may fail only while Postfix itself is down, or by the receiver's own 5xx."""
    stops = [fault for fault in record if fault.kind == faults.SENDING_POSTFIX]
    for message in messages:
        for attempt in message.attempts[:-1]:
            if not any(stop.overlaps(attempt.began, attempt.ended) for stop in stops):
                yield f"message {message.number}: Postfix was up, and yet {attempt.answer}"


def deferred_others(log, record):
    """Mail that is not for our transport may wait only for DNS, the receiver or Postfix."""
    postfix = (faults.SENDING_POSTFIX, faults.RECEIVING_POSTFIX)
    stops = [fault for fault in record if fault.kind in postfix]
    for line in _DEFERRAL.finditer(log):
        stamp, domain, reason = line.groups()
        if "[idmx" in reason:
            excused = domain in IDMX_DOMAINS
        else:
            excused = (
                _NO_DNS in reason
                or _MOODY in reason
                or _RECEIVER_GONE.search(reason)
                or any(stop.overlaps(moment(stamp), moment(stamp) + 1) for stop in stops)
            )
        if not excused:
            yield f"other mail was deferred: {line[0]}"


def sure_recipients(messages, since):
    """Of the messages submitted since then, those whom no receiver defers or rejects."""
    for message in messages:
        if message.attempts[0].began > since and not message.refused:
            for to in message.recipients:
                if to.endswith((f"@{STEADY}", f"@{LEGACY}")):
                    yield message.number, to


def held_up(recipients, copies, until):
    for number, to in recipients:
        if not any(copy.written < until for copy in copies.get((number, to), ())):
            yield f"{to}: did not arrive while our daemons and files were gone"
