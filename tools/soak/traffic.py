"""Clients that submit the messages as a mail program would, or as a stranger."""

import hashlib
import random
import smtplib
import time
from concurrent.futures import ThreadPoolExecutor

from tests.lab import OUTSIDE, compose
from tools.soak.messages import AUTHOR, FORGED, Attempt
from tools.soak.old_mail import OldMail
from tools.soak.scene import forwarding_alias

SUBMITTERS = 20
_PAUSING_CLIENTS = 30
_CATCH_UP = 5  # seconds of an outage that the clients make up for
_GIVE_UP = 180


class Traffic:
    def __init__(self, scene, seed):
        self._host = scene.sender
        self._old_mail = OldMail(scene.receiver)
        self._seed = seed

    def send(self, messages, rate):
        """At the rate on average, so that faults meet flowing mail."""
        firsts = [message for message in messages if not message.is_twin]
        pausing = []

        def take_turns(share):
            due = time.monotonic()
            for message in share:
                if message.pause:
                    pausing.append(aside.submit(self._send, message))
                else:
                    self._send(message)
                due = max(due, time.monotonic() - _CATCH_UP) + SUBMITTERS / rate
                time.sleep(max(0, due - time.monotonic()))

        with ThreadPoolExecutor(_PAUSING_CLIENTS) as aside, ThreadPoolExecutor(SUBMITTERS) as pool:
            list(pool.map(take_turns, (firsts[n::SUBMITTERS] for n in range(SUBMITTERS))))
        for sending in pausing:
            sending.result()

    def _send(self, message):
        chance = message.copies_old_mail and random.Random(f"{self._seed} {message.number}")
        if old := chance and self._old_mail.pick(chance):
            head, body = old.head, old.body
        else:
            head = compose(AUTHOR, f"soak-{message.number}", b"")[:-2].replace(b"\r\n", b"\n")
            body = message.body
        for each in filter(None, (message, message.twin)):
            each.digest = hashlib.sha256(body).digest()
            if old:
                each.copied = "a requeued message" if old.was_requeued else "an old message"
            self._submit(each, head, body)

    def _submit(self, message, head, body):
        """Tries until it hears 2xx or 5xx. Each try is marked, so that its copies can be told."""
        deadline = time.monotonic() + _GIVE_UP + message.pause
        old_hops = (b"\n" + head).count(b"\nReceived:")
        while time.monotonic() < deadline:
            mark = b"X-Submission: %d %d %d\n" % (message.number, len(message.answers), old_hops)
            began = time.time()
            try:
                self._try(message, b"".join([head, mark, b"\n", body]).replace(b"\n", b"\r\n"))
            except OSError as error:  # which includes smtplib's
                message.attempts.append(Attempt(repr(error), began, time.time()))
                message.refused = (
                    isinstance(error, smtplib.SMTPDataError) and error.smtp_code >= 500
                )
                if message.refused:
                    return
                time.sleep(0.2)
            else:
                message.attempts.append(Attempt("250", began, time.time()))
                return
        raise AssertionError(f"message {message.number} was never taken: {message.answers[-1]}")

    def _try(self, message, content):
        host, to = self._host, message.recipients
        if message.kind == FORGED:
            host.submit(map(forwarding_alias, to), content, message.sender, source=OUTSIDE)
        elif message.pause and not message.answers:
            self._pause_before_data(message, content)
        elif message.by_sendmail:
            host.sendmail(to, content)
        else:
            host.submit(to, content, source=message.client)

    def _pause_before_data(self, message, content):
        [recipient] = message.recipients
        with self._host.smtp(message.client) as client:
            client.ehlo()
            for code, text in (client.mail(message.sender), client.rcpt(recipient)):
                if code != 250:
                    raise smtplib.SMTPResponseException(code, text)
            time.sleep(message.pause)
            code, text = client.data(content)
            if code != 250:
                raise smtplib.SMTPDataError(code, text)
