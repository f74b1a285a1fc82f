"""Delivered messages, for clients to send again and for strangers to copy from."""

import itertools
import os
import re
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from tests.lab import Mail
from tools.soak.scene import SENDER

_SAMPLE = 400  # files of the mailbox, in the directory's own order
_REFRESH = 5
_LARGEST = 100_000
_OF_DELIVERY = re.compile(rb"(?im)^(Return-Path|X-Original-To|Delivered-To|X-Submission):.*\n")
_OUR_HOP = re.compile(rb"(?m)^Received:(?:.*\n[ \t])*?.*\bby mx\.%b" % re.escape(SENDER).encode())
# Only pickup writes this, and it is a requeue unless it is the oldest hop.
_REQUEUED = re.compile(rb"(?s)\nReceived: by \S+ \(Postfix, from userid.*\nReceived:")


@dataclass(frozen=True)
class OldMessage:
    """Its lines end in LF."""

    head: bytes
    body: bytes
    was_requeued: bool

    def as_it_left_us(self):
        """Without the receiver's fields, so that our own Received field is on top."""
        return OldMessage(
            self.head[_OUR_HOP.search(self.head).start() :], self.body, self.was_requeued
        )


class OldMail:
    def __init__(self, host):
        self._box = host.maildir / "box" / "new"
        self._read = {}
        self._read_at = float("-inf")
        self._lock = threading.Lock()

    def pick(self, chance):
        """Half the time one that was requeued, if there is any. None while there is no mail."""
        with self._lock:
            if not any(self._read.values()) or time.monotonic() - self._read_at > _REFRESH:
                self._refresh()
            usable = [old for old in self._read.values() if old]
        requeued = [old for old in usable if old.was_requeued]
        if not (choices := requeued if requeued and chance.random() < 0.5 else usable):
            return None
        old = chance.choice(choices)
        return old.as_it_left_us() if chance.random() < 0.5 else old

    def _refresh(self):
        if self._box.exists():
            with os.scandir(self._box) as entries:
                paths = [entry.path for entry in itertools.islice(entries, _SAMPLE)]
            self._read = {p: self._read[p] if p in self._read else _parse(Path(p)) for p in paths}
            self._read_at = time.monotonic()


def _parse(path):
    """None for a large message, and for one that is itself a copy or a forgery."""
    mail = Mail(path.read_bytes())
    if len(mail.raw) > _LARGEST or not mail.recipient.startswith("new"):
        return None
    head = _OF_DELIVERY.sub(b"", mail.head + b"\n")
    return OldMessage(head, mail.body, bool(_REQUEUED.search(mail.head)))
