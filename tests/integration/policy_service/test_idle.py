"""In a file of its own, so that its long wait overlaps the other tests."""

import time

from tests.lab.socketmap import ask, connect


def test_a_connection_that_was_idle_for_65_seconds_is_still_answered(lab):
    host = lab.host("a.test", sends=True, start=False)
    host.cli("setup")
    host.policy.start()
    with connect(host) as link:
        assert ask(link, b"b.test") == b"NOTFOUND "
        time.sleep(65)
        assert ask(link, b"b.test") == b"NOTFOUND "
