"""With any one part of the wiring gone, mail flows, no forgery is signed, and a metric says so."""

import json
import re
import urllib.request

import pytest

from idmx_milter.outbound.control import ask_daemon
from tests.lab import OUTSIDE, answers, wait_for

# A service of Postfix's own names each of these, and needs it. Only the metric is tested.
NAMED_BY_POSTFIX = {("-MX", "idmx-in-cleanup/unix"), ("-MX", "idmx-rewrite/unix")}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def mx(lab):
    return lab.host("mx.test", catch_all=True)


@pytest.fixture(scope="module")
def receiver(lab, mx):
    lab.receiver("newer.test", capabilities=answers.capabilities(versions=["v2"]), mx=mx)
    return lab.receiver("b.test", mx=mx)


@pytest.fixture(scope="module")
def host(lab, receiver):
    return lab.host(
        "a.test",
        sends=True,
        receives=True,
        main={"virtual_alias_maps": "inline:{forward@a.test=bob@b.test}"},
        config={"metrics": {"listen": "127.0.0.1:9464"}},
    )


def faults():
    """By the milter's metrics and the bridge's."""
    pages = (_DIRECT.open(f"http://127.0.0.1:{port}/metrics").read() for port in (9464, 9466))
    found = re.findall(r'idmx_wiring_fault\{part="(\w+)"\} (\d)', b"".join(pages).decode())
    return {part for part, value in found if value == "1"} if len(found) == 7 else None


def removals(host):
    """Arguments for postconf. They come from what `setup` wrote, so a new part is tested too."""
    record = json.loads((host.config_dir / "idmx-setup.json").read_text())
    services = (line.split() for line in host.postconf("-M").splitlines())
    return [
        *(("-X", name) for name in record["main"]),
        *(("-MX", f"{name}/{kind}") for name, kind, *_ in services if name in record["options"]),
    ]


def settle(host):
    """Rather than wait for the milter's review of its routes."""
    for domain in ("b.test", "newer.test"):
        ask_daemon(host.queue_dir / "idmx", domain, False)
    host.reload_postfix()


def assert_mail_flows(host, receiver, mx, missing, removal):
    if "border" not in missing:
        host.wait_for_border()  # or nothing would be signed anyway
    ours = host.send(["bob@b.test", "bob@newer.test", "bob@mx.test", "bob@a.test"])
    forged = host.send("forward@a.test", source=OUTSIDE)
    wait_for(host.queue_is_empty, f"an empty queue after {removal}")
    mx.wait_for_mail(forged)
    mx.wait_for_mail(ours, 3 - len(receiver.posts_of(ours)))
    assert host.mail(ours), removal
    assert not receiver.posts_of(forged), removal
    assert receiver.posts_of(ours) or missing & {"routes", "border"}, removal


def test_any_one_part_can_go(host, receiver, mx):
    files = {path: path.read_text() for path in host.config_dir.glob("ma*.cf")}
    parts = removals(host)
    assert {("-X", "idmx_border"), ("-MX", "idmx/unix"), ("-MX", "idmx-in/unix")} <= set(parts)
    settle(host)
    wait_for(lambda: faults() == set(), "the metrics")
    for removal in parts:
        host.postconf(*removal)
        missing = wait_for(faults, f"a metric after {removal}")
        if removal not in NAMED_BY_POSTFIX:
            settle(host)
            assert_mail_flows(host, receiver, mx, missing, removal)
        path = host.config_dir / ("main.cf" if removal[0] == "-X" else "master.cf")
        path.write_text(files[path])
        host.postconf("-n")
        wait_for(lambda: faults() == set(), f"the metrics to clear after {removal}")
        settle(host)
    assert host.log_lines("Postfix is not fully wired: master.cf lacks the service idmx;")
