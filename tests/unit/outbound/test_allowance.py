import math

import pytest

from idmx_milter.outbound.milter.allowance import PAUSE, Allowances


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    return now


def test_waits_add_up_for_each_client_until_it_pauses(clock):
    allowances = Allowances()
    assert allowances.begin("a", 1) == math.inf
    for left in (0.25, 0):
        with allowances.waiting("a", 5):
            clock[0] += 0.75
        assert allowances.begin("a", 1) == left
    assert allowances.begin("b", 1) == math.inf
    clock[0] += PAUSE
    assert allowances.begin("a", 1) == math.inf


def test_a_long_wait_in_one_session_is_no_pause_and_counts_for_the_others(clock):
    allowances = Allowances()
    allowances.begin("a", 1)
    with allowances.waiting("a", 5):
        clock[0] += 2 * PAUSE
        assert allowances.begin("a", 1) == 0
