"""The sender's files are damaged or deleted. Mail flows on, and `doctor` says what happened."""

import shutil
import urllib.request

import pytest

from tests.integration.outbound.helpers import one_request
from tests.lab import new_tag, wait_for
from tests.lab.answers import accept, hang_up, problem


@pytest.fixture(scope="module")
def sender(lab):
    return lab.host("a.test", sends=True, config={"metrics": {"listen": "127.0.0.1:9464"}})


@pytest.fixture
def state(sender):
    directory = sender.state_dir / "outbound"
    yield directory
    for note in directory.glob("*.replaced"):
        note.unlink()


def complaints(sender):
    findings = sender.cli_json("doctor")["findings"]
    return " ".join(f["message"] for f in findings if f["topic"] == "state" and f["level"] != "ok")


def replaced(name):
    metrics = urllib.request.urlopen("http://127.0.0.1:9464/metrics").read().decode()
    return float(metrics.split(f'idmx_state_files_replaced_total{{file="{name}"}} ')[1].split()[0])


@pytest.mark.parametrize("when", ["stopped", "running"])
@pytest.mark.parametrize("name", ["ledger.sqlite", "discovery.sqlite"])
def test_a_corrupt_file_is_set_aside(sender, routed, mx, state, name, when):
    receiver = routed(problem(503, "temporary_failure"))
    waiting = sender.send(f"bob@{receiver.domain}")
    sender.wait_for_deferral(f"bob@{receiver.domain}")
    if when == "stopped":
        sender.milter.stop()
    with sender.milter.frozen():
        for path in state.glob(f"{name}*"):
            if not path.name.endswith("-shm") and "damaged" not in path.name:
                path.write_bytes(b"garbage!" * (path.stat().st_size // 8))
    if when == "stopped":
        assert f"{name} is damaged" in complaints(sender)
        sender.milter.start()
    # Until a cache misses, only the regular check sees it, which is rarer on a busy machine.
    wait_for((state / f"{name}.replaced").exists, "the damage to be found", timeout=180)
    receiver.answers = [accept]
    sender.wait_for_log(f"bob@{receiver.domain}", "accepted over IDMX", timeout=180)
    fresh = sender.send(f"{new_tag()}@{receiver.domain}", by="sendmail")
    sender.drain()
    assert len(receiver.posts_of(fresh)) == 1
    assert not mx.mail(waiting)
    assert f"{name} was damaged" in complaints(sender)
    assert replaced(name) >= 1
    assert "Traceback" not in sender.milter.output()


def test_a_directory_that_is_emptied_under_the_daemons_loses_nothing(sender, routed, mx, state):
    receiver = routed(hang_up)
    waiting = sender.send(f"bob@{receiver.domain}")
    sender.wait_for_deferral(f"bob@{receiver.domain}")
    with sender.milter.frozen():
        for path in state.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    wait_for(lambda: len(list(state.glob("*.replaced"))) == 2, "both files to be back")
    receiver.answers = [accept]
    sender.tool("postqueue", "-f")
    fresh = sender.send(f"{new_tag()}@{receiver.domain}")
    sender.drain()
    assert one_request(receiver.posts_of(waiting))
    assert len(receiver.posts_of(fresh)) == 1
    assert not mx.mail(waiting)
    assert complaints(sender).count("was deleted") == 2


def test_without_the_daemon_discover_does_the_work_itself(lab, sender):
    lab.receiver("alone.test")
    sender.milter.stop()
    assert sender.cli_json("discover", "alone.test")[0]["route"] == "idmx"
    sender.milter.start()
    assert "alone.test" in sender.routes()
