"""The benchmark runs, and its own checks can fail. Nothing here asserts a speed."""

import socket
import time
from dataclasses import replace

import pytest

from tools.bench.results import cpu_table, results_table
from tools.bench.rig import FAR, IDMX, MILTER, NEAR, ROUND_TRIPS, SMTP, TRANSPORT, Rig
from tools.bench.rows import ROWS, Plan

# The other rows start many hosts of their own, or wait for seconds.
CHEAP = "legacy latency loopback mailing large recipients unknown policy stalled records memory"


@pytest.fixture(scope="module")
def rig(lab):
    return Rig(lab, testing={"route_settle": "0s"})


@pytest.mark.parametrize("name", CHEAP.split())
def test_a_row_runs_and_its_mail_takes_the_intended_path(rig, name):
    verified = rig.verified
    results = list(ROWS[name](rig, Plan(rounds=1, scale=0.007 if name == "unknown" else 0.002)))
    assert results
    assert len(results_table(results).splitlines()) == 2 + len(results)
    assert cpu_table(results).startswith("| CPU")
    assert rig.verified > verified or name == "policy"


def test_the_proxy_charges_for_connecting(rig):
    """A lower bound, which no load can break."""
    address = rig.receiver.links[FAR].address
    began = time.monotonic()
    with socket.create_connection((address, 25), timeout=30) as connection:
        assert connection.recv(100).startswith(b"220 ")
    assert time.monotonic() - began > 1.9 * ROUND_TRIPS[FAR]


@pytest.mark.parametrize(
    ("taken", "intended"), [(SMTP, IDMX), (TRANSPORT, MILTER), (TRANSPORT, SMTP)]
)
def test_mail_by_another_path_fails_the_run(rig, taken, intended):
    with pytest.raises(AssertionError, match=f"by {taken}, not {intended}"):
        rig.one(replace(rig.route(taken, NEAR), path=intended))
