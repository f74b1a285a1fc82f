import asyncio
import time
from pathlib import Path

import pytest

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.load import parse_config
from idmx_milter.discovery.feed import Feed
from idmx_milter.discovery.lanes import Lanes
from idmx_milter.discovery.routes import Routes
from idmx_milter.discovery.store import AT_ONCE, Route

ON, OFF = (parse_config(f'[outbound]\nmode = "{mode}"', Path("c.toml")) for mode in ("on", "off"))


def route(valid_for=None, release_at=None):
    valid_until = time.time() + valid_for if valid_for else 0
    return Route("b.test", "", "", valid_until, release_at, 0, 0)


@pytest.fixture
def parts(tmp_path, monkeypatch):
    monkeypatch.setattr("idmx_milter.discovery.routes._RECHECK_ENDED", 0)
    (tmp_path / "idmx").mkdir()
    live, feed = LiveConfig(ON), Feed()
    return live, feed, Routes(live, Lanes(tmp_path), feed)


def withdraw(routes, unfinished=False, committed=False):
    asyncio.run(routes.withdraw_ended(lambda _: unfinished, lambda _: committed))


def test_a_route_comes_back_with_the_rollout_however_briefly_that_was_off(parts):
    live, feed, routes = parts
    routes.follow(route(600))
    live.current = OFF
    routes.follow_rollout()
    withdraw(routes)
    assert not feed.domains
    live.current = ON
    routes.follow_rollout()
    assert list(feed.domains) == ["b.test"]


@pytest.mark.parametrize(
    ("release_at", "unfinished", "committed", "stays"),
    [
        (None, False, False, False),
        (None, True, False, True),
        (2, True, False, False),
        (2, True, True, True),
        (AT_ONCE, True, True, False),
    ],
)
def test_an_ended_route_stays_while_deliveries_need_it(
    parts, release_at, unfinished, committed, stays
):
    _, feed, routes = parts
    routes.follow(route(600))
    routes.follow(route(release_at=release_at))
    withdraw(routes, unfinished, committed)
    assert "b.test" not in routes
    assert bool(feed.domains) == stays
