"""When a peer's clients may be dropped."""

from types import SimpleNamespace

import pytest

from idmx_milter.net import connections


@pytest.mark.parametrize("size", [100, None])
def test_a_pair_is_unused_once_it_has_long_had_no_request(monkeypatch, size):
    now = 1000
    monkeypatch.setattr(connections, "time", SimpleNamespace(monotonic=lambda: now))
    pair = connections.ConnectionPair(lambda pings: object())
    now += connections.KEPT_FOR
    connection = pair.choose(size)
    now += connections.KEPT_FOR
    assert not pair.is_unused()
    now += 1
    assert pair.is_unused()
    connection.requests = 1
    assert not pair.is_unused()
