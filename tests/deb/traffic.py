"""Mail in both directions while something happens to the machine."""

import smtplib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.lab import wait_for

_PAUSE = 0.5
_MOST = 3000  # messages each way


class Traffic:
    """Flows inside `with`. It has begun before the body runs, and outlasts it."""

    def __init__(self, machine, peer, flushing=False):
        """With `flushing`, Postfix retries its queued mail all the while."""
        self._machine, self._peer, self._flushing = machine, peer, flushing
        self._stop = threading.Event()
        self.sent, self.received, self.refusals = [], [], []

    def __enter__(self):
        self._pool = ThreadPoolExecutor()
        self._flows = [
            self._pool.submit(self._flow, self._machine, "bob@b.test", self.sent),
            self._pool.submit(self._flow, self._peer, "alice@example.org", self.received),
            self._pool.submit(
                self._flow, self._machine, "alice@example.org", self.received, by="stranger"
            ),
            self._pool.submit(self._flush),
        ]
        self._wait_for_more()
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                self._wait_for_more()
        finally:
            self._stop.set()
            self._pool.shutdown()
        for flow in self._flows:
            flow.result()

    def _wait_for_more(self):
        sent, received = len(self.sent) + 3, len(self.received) + 3
        wait_for(lambda: len(self.sent) >= sent and len(self.received) >= received, "traffic", 60)

    def _flow(self, sender, to, taken, **options):
        while not self._stop.wait(_PAUSE) and len(taken) < _MOST:
            try:
                taken.append(sender.send(to, **options))
            except OSError as error:  # smtplib's errors too
                self.refusals.append(error)

    def _flush(self):
        while self._flushing and not self._stop.wait(_PAUSE / 2):
            self._machine.sh("postqueue -f", check=False)

    def assert_none_was_refused(self):
        """Not even for the moment."""
        refusals = self.refusals + self._machine.refusals()
        assert not refusals, refusals

    def assert_each_arrived_once(self):
        machine, peer = self._machine, self._peer

        def empty():
            machine.sh("postqueue -f")
            peer.tool("postqueue", "-f")
            return not machine.queue() and peer.queue_is_empty()

        wait_for(empty, "both queues to empty", 300)
        machine.drain()
        for receiver, tags in ((peer, self.sent), (machine, self.received)):
            copies = {tag: receiver.mail(tag) for tag in tags}
            assert {tag: len(mails) for tag, mails in copies.items() if len(mails) != 1} == {}
            by_idmx = sum(mail.by_idmx for [mail] in copies.values())
            print(f"{len(tags)} messages arrived once, {by_idmx} of them over IDMX")
        print(f"{len(self.refusals)} submissions were to be tried later")
        assert [error for error in self.refusals if _is_final(error)] == []


def _is_final(error):
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        return any(code >= 500 for code, _ in error.recipients.values())
    return getattr(error, "smtp_code", 0) >= 500
