"""How `setup` and an upgrade put the border in place."""

import json
from pathlib import Path

import pytest

from tests.lab import OUTSIDE
from tests.lab.scene import MILTER, Scene

FORMATS = Path(__file__).parents[2] / "formats"
TRUSTED = "permit_sasl_authenticated, permit_mynetworks"


def configuration(host):
    return host.postconf("-n"), host.postconf("-M")


def is_marked(host, sender):
    [mail] = host.wait_for_mail(host.send(f"bob@{host.domain}", sender=sender, source=OUTSIDE))
    return mail.fields("X-IDMX-Outside") == ["forwardable"]


def test_an_upgrade_rewires_only_what_setup_wired(lab):
    scene = Scene(lab, receives=True, start=False)
    host, record_file = scene.host, scene.host.config_dir / "idmx-setup.json"
    bare = configuration(host)
    host.publish_records(host.cli("setup", "--no-wiring").stdout)
    record = (FORMATS / "setup-1.json").read_text()
    record = record.replace("/var/lib/postfix-idmx", str(host.state_dir))
    host.postconf(**{name: after for name, (_, after) in json.loads(record)["main"].items()})
    with (host.config_dir / "master.cf").open("a") as master:
        master.write((FORMATS / "setup-1.master.cf").read_text())
    host.start(setup=False)
    by_hand = configuration(host)
    assert "lacks $idmx_border" in host.cli("setup", "--rewire").stdout
    assert configuration(host) == by_hand

    record_file.write_text(record)
    assert "wired and reloaded" in host.cli("setup", "--rewire").stdout
    host.wait_for_border()
    scene.wait_for_way(scene.routed_domain(), MILTER)
    assert is_marked(host, "alice@a.test")
    host.cli("setup", "--undo")
    assert configuration(host) == bare


@pytest.fixture(scope="module")
def idle(lab):
    main = {"smtpd_restriction_classes": "strict", "strict": "reject_unauth_pipelining"}
    return lab.host("idle.test", sends=True, start=False, main=main)


@pytest.mark.parametrize(
    "wired",
    [
        "reject_unauth_pipelining, $idmx_border, permit",
        "strict, reject_rbl_client rbl.test, warn_if_reject reject, $idmx_border",
        f"{TRUSTED}, $idmx_border, warn_if_reject check_policy_service unix:private/policy",
        "permit_mynetworks, reject",
        "permit_mynetworks, check_policy_service unix:private/policy",
    ],
)
def test_the_rule_goes_only_where_it_changes_no_verdict(idle, wired):
    theirs = wired.replace(", $idmx_border", "")
    idle.postconf(smtpd_data_restrictions=theirs)
    printed = idle.cli("setup").stdout
    assert idle.postconf("-h", "smtpd_data_restrictions") == wired
    assert ("Nothing is signed" in printed) == (wired == theirs and "policy" in wired)
    idle.cli("setup", "--undo")
    assert idle.postconf("-h", "smtpd_data_restrictions") == theirs


def test_mail_by_the_bridge_is_marked_like_any_strangers(lab):
    host = lab.host("both.test", sends=True, receives=True)
    friend = lab.host("friend.test", sends=True)
    for inject in ("smtpd", "sendmail"):
        host.bridge.stop()
        host.configure(inbound={"inject": inject})
        host.bridge.start()
        [mail] = host.wait_for_mail(friend.send("bob@both.test"))
        assert (mail.by_idmx, mail.fields("X-IDMX-Outside")) == (True, ["forwardable"])
