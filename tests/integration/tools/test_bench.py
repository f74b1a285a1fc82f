"""The benchmark runs, and its own checks can fail. Nothing here asserts a speed."""

import socket
import time
from dataclasses import replace

import pytest

from tools.bench.results import Figure, Result, cpu_table, results_table
from tools.bench.rig import MILTER, NEAR, ROUND_TRIP, SMTP, TRANSPORT, Rig
from tools.bench.rows import ROWS, Plan


@pytest.fixture(scope="module")
def rig(lab):
    return Rig(lab)


@pytest.mark.parametrize("name", ROWS)
def test_each_row_runs_and_its_mail_takes_the_intended_path(rig, name):
    verified = rig.verified
    results = list(ROWS[name](rig, Plan(rounds=1, scale=0.002)))
    assert any(result.target for result in results)
    assert len(results_table(results).splitlines()) == 2 + len(results)
    assert cpu_table(results).startswith("| CPU")
    assert rig.verified > verified or name == "policy"


def test_the_proxy_charges_for_connecting(rig):
    """A lower bound, which no load can break."""
    assert rig.receiver
    began = time.monotonic()
    with socket.create_connection((rig.proxy.address, 25), timeout=30) as connection:
        assert connection.recv(100).startswith(b"220 ")
    assert time.monotonic() - began > 1.9 * ROUND_TRIP


@pytest.mark.parametrize(("taken", "intended"), [(SMTP, MILTER), (TRANSPORT, MILTER)])
def test_mail_by_another_path_fails_the_run(rig, taken, intended):
    with pytest.raises(AssertionError, match=f"by {taken}, not {intended}"):
        rig.one(replace(rig.route(taken, NEAR), path=intended))


def test_targets_apply_to_the_ratio_of_the_medians():
    fast, slow = Figure("a", [300, 10, 200], "/s"), Figure("b", [100], "/s")
    table = results_table([Result("w", fast, slow, 2), Result("w", fast, slow, at_most=1.5)])
    assert table.splitlines()[2:] == [
        "| w | a: 200/s (10 to 300) | b: 100/s | 2.00× | ≥ 2×: met |",
        "| w | a: 200/s (10 to 300) | b: 100/s | 2.00× | ≤ 1.5×: **missed** |",
    ]
