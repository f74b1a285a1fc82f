"""A bridge that is killed doubles only the few messages that Postfix was just taking."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.lab import wait_for
from tests.lab.client import Connection


def test_a_kill_under_load_makes_three_extra_copies_at_most(lab, sender):
    host = lab.host("b.test", receives=True)
    answered, unanswered, killed = [], [], threading.Event()

    def keep_sending():
        with Connection(lab, host) as link:
            while not killed.is_set() and len(answered) < 5000:
                post = sender.post(host)
                unanswered.append(post)
                with contextlib.suppress(OSError):
                    assert link.send(post).results == ["accepted"]
                    unanswered.remove(post)
                    answered.append(post)
                    continue
                return

    with ThreadPoolExecutor(20) as threads:
        senders = [threads.submit(keep_sending) for _ in range(20)]
        try:
            wait_for(lambda: len(answered) > 100, "mail to flow")
            host.bridge.kill()
        finally:
            killed.set()
    assert [thread.result() for thread in senders] == [None] * 20
    host.bridge.start()
    with Connection(lab, host) as link:
        assert all(link.send(post).results == ["accepted"] for post in unanswered)
    host.drain()
    copies = [len(host.mail(post.tag)) for post in answered + unanswered]
    assert min(copies) == 1
    assert sum(copies) - len(copies) <= 3
