"""How `setup` and an upgrade put the border in place."""

import json
from pathlib import Path

import pytest

from idmx_milter.postfix.border.gaps import Border
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from tests.lab import OUTSIDE
from tests.lab.scene import FALLBACK, MILTER, Scene

FORMATS = Path(__file__).parents[2] / "formats"
TRUSTED = "permit_sasl_authenticated, permit_mynetworks"


def configuration(host):
    return host.postconf("-n"), host.postconf("-M")


def border(host):
    return Border(PostfixSnapshot(Postfix(host.config_dir)))


def is_marked(host, sender):
    [mail] = host.wait_for_mail(host.send(f"bob@{host.domain}", sender=sender, source=OUTSIDE))
    return mail.fields("X-IDMX-Outside") == ["yes"]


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
    by_hand, to = configuration(host), f"bob@{scene.routed_domain()}"
    assert "lacks $idmx_border" in host.cli("setup", "--rewire").stdout
    assert configuration(host) == by_hand
    assert scene.way(to) == FALLBACK

    record_file.write_text(record)
    assert "wired and reloaded" in host.cli("setup", "--rewire").stdout
    host.wait_for_border()
    scene.wait_for_way(to.partition("@")[2], MILTER)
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


def test_many_domains_and_those_of_a_table_are_covered(lab):
    host = lab.host("many.test", sends=True, start=False)
    key = host.config["signing"]["many.test"]
    host.configure(signing={f"customer-{number}.test": key for number in range(1000)})
    hosted = host.table("hosted", "listed.test ok")
    host.postconf(virtual_alias_domains=hosted, parent_domain_matches_subdomains="")
    host.postconf("-MX", "showq/unix")
    before = configuration(host)
    host.cli("setup")
    host.start_postfix()
    for domain in ("customer-999.test", "sub.customer-5.test", "listed.test"):
        assert is_marked(host, f"x@{domain}")
    assert not is_marked(host, "x@other.test")
    asked = {"customer-999.test", "listed.test", "other.test"}
    assert border(host).covered(asked) == asked - {"other.test"}
    assert host.postconf("-M", "showq")

    host.postconf(virtual_alias_domains="")
    (host.config_dir / "hosted.lmdb").unlink()
    host.reload_postfix()
    assert not is_marked(host, "x@listed.test")  # and not deferred either
    assert not border(host).covered({"listed.test"})
    host.postconf(virtual_alias_domains=hosted)
    host.cli("setup", "--undo")
    assert configuration(host) == before


def test_mail_by_the_bridge_is_marked_like_any_strangers(lab):
    host = lab.host("both.test", sends=True, receives=True)
    for domain, marks in (("sub.both.test", ["yes"]), ("friend.test", [])):
        [mail] = host.wait_for_mail(lab.host(domain, sends=True).send("bob@both.test"))
        assert (mail.by_idmx, mail.fields("X-IDMX-Outside")) == (True, marks)
