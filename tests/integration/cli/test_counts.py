"""What `status` counts, and that pflogsumm comes to the same totals."""

import re
from pathlib import Path

import pytest

from tests.integration.inbound.redis_server import Redis
from tests.lab import answers, wait_for
from tests.lab.client import Sender
from tests.lab.namespace import run

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def host(lab):
    """It has sent mail by every path, and has received one message."""
    mx = lab.host("mx.test", catch_all=True)
    host = lab.host("a.test", sends=True, receives=True)
    lab.receiver("good.test")
    lab.receiver("newer.test", capabilities=answers.capabilities(versions=["v2"]), mx=mx)
    host.cli("discover", "good.test", "newer.test")
    host.send(["bob@good.test", "carol@good.test"])
    host.send("dave@good.test", rcpt_options=["NOTIFY=SUCCESS"])
    host.send("bob@newer.test")
    host.send("bob@mx.test")
    peer = Sender(lab, "peer.test")
    assert peer.send(host, peer.post(host)).results == ["accepted"]
    host.drain()
    wait_for(lambda: host.cli_json("status")["recipients"]["idmx"] == 3)
    wait_for(lambda: host.cli_json("status")["recipients"]["fallback"] == 1)
    wait_for(lambda: host.cli_json("status")["recipients"]["smtp"] == 1)
    return host


def test_status_has_reasons_for_smtp_and_each_domain(host):
    report = host.cli_json("status")
    reasons = {row["reason"]: (row["recipients"], row["example"]) for row in report["smtp_reasons"]}
    assert reasons.pop("idmx.DOMAIN does not serve IDMX v1") == (1, "newer.test")
    assert reasons == {"no SVCB record at _idmx.DOMAIN": (1, "mx.test")}
    good, newer = report["domains"]
    assert (good["domain"], good["idmx"], good["idmx_direct"]) == ("good.test", 3, 2)
    assert 0 < good["median_seconds"] <= good["p95_seconds"]
    assert (newer["domain"], newer["fallback"], newer["median_seconds"]) == ("newer.test", 1, None)
    text = host.cli("status").stdout
    assert re.search(r"good.test +3 +0 +0 +\d+ m?s +\d+ m?s\n", text)
    assert re.search(r"1 +newer.test +idmx.DOMAIN does not serve", text)


def test_status_lists_who_sent_to_us(lab):
    host = lab.host("open.test", receives=True, config={"inbound": {"block": ["bad.test"]}})
    friend, blocked = Sender(lab, "friend.test"), Sender(lab, "bad.test")
    for to in ("bob", "carol", "nobody"):
        friend.deliver(host, [to])
    assert blocked.send(host, blocked.post(host)).status == 403
    host.bridge.stop()
    rows = [(r["domain"], r["accepted"], r["refused"]) for r in host.cli_json("status")["senders"]]
    assert rows == [("friend.test", 2, 1), ("bad.test", 0, 1)]
    assert re.search(r"friend.test +2 +1 +\d{4}-", host.cli("status").stdout)


def test_doctors_own_request_is_not_counted_as_a_refusal(lab):
    host, stranger = lab.host("tried.test", receives=True), Sender(lab, "keyless.test")
    host.cli("doctor", check=False)
    host.wait_for_log("401 key_unusable", "postfix-idmx.invalid")
    lab.dns.set(stranger.key_name, "TXT")
    assert stranger.send(host, stranger.post(host)).status == 401
    host.bridge.stop()
    assert re.search(r"\b1 +requests? refused: key_unusable", host.cli("status").stdout)


def test_pflogsumm_counts_each_delivery_once(host):
    log = run("awk", "-f", ROOT / "packaging/pflogsumm.awk", host.maillog)
    summary = run("pflogsumm", input=log.encode())
    totals = {
        name: int(count)
        for count, name in re.findall(r"(?m)^ +(\d+) +(received|delivered|bounced)$", summary)
    }
    # Three over IDMX, two by SMTP, one from the bridge and the success report.
    assert totals == {"received": 5, "delivered": 7, "bounced": 0}
    by_domain = summary.partition("Message Delivery")[2].partition("Messages Received")[0]
    counts = {line.split()[-1]: line.split()[0] for line in by_domain.splitlines() if "." in line}
    assert counts == {"good.test": "3", "newer.test": "1", "mx.test": "1", "a.test": "2"}
    assert "no size data" not in summary


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_inbound_counts_outlive_a_restart(lab, store):
    inbound = {}
    if store == "redis":
        Redis(lab, 6379, "appendonly yes", "appendfsync always")
        inbound = {"store": "redis://127.0.0.1/0"}
    host = lab.host(f"{store}.test", receives=True, config={"inbound": inbound})
    peer = Sender(lab, f"to-{store}.test")
    for _ in range(2):
        post = peer.post(host)
        peer.send(host, post)
        peer.send(host, post)
        host.bridge.stop()
        host.bridge.start()
    assert host.cli_json("status")["inbound"] == {
        "recipients": {"accepted": 2, "rejected": 0, "deferred": 0},
        "requests": {"processed": 2, "replayed": 2, "capabilities": 0},
        "refusals": {},
    }
    assert "2      recipients accepted" in host.cli("status").stdout
