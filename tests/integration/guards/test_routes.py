"""Postfix's own routes keep a domain off IDMX, also when added while the daemons run."""

import pytest

from tests.lab import answers
from tests.lab.scene import FALLBACK, LOCAL, MILTER, RELAY, SMTP, TRANSPORT


def test_without_a_rule_mail_goes_over_idmx(scene, domain):
    assert scene.way(f"bob@{domain}") == MILTER
    assert scene.way(f"bob@{domain}", by="sendmail") == TRANSPORT


def test_own_domains_stay_here(scene, host):
    virtual, aliased, local = (scene.routed_domain() for _ in range(3))
    (host.config_dir / "local-domains").write_text(f"# ours\n{local.upper()}\n")
    with scene.changed(
        virtual_mailbox_domains="a.test, " + host.table("domains", f"{virtual} ok"),
        virtual_mailbox_maps="static:box/",
        virtual_alias_maps=host.table("virtual", f"{aliased} ok\n@{aliased} bob@a.test"),
        mydestination=host.config_dir / "local-domains",
        local_transport="virtual",
        local_recipient_maps="",
    ):
        for domain in (virtual, aliased, local):
            scene.wait_for_route(domain, listed=False)
        ways = scene.ways(host.send([f"x@{virtual}", f"x@{aliased}", f"x@{local}"]))
        assert ways == dict.fromkeys([f"x@{virtual}", "bob@a.test", f"x@{local}"], LOCAL)


def test_relay_domains_and_their_subdomains_keep_their_transport(scene):
    parent = scene.routed_domain()
    child = scene.routed_domain(parent)
    with scene.changed(relay_domains=parent, relay_transport=f"relay:{scene.relay}"):
        # The first of these meets the old route, which the transport then withdraws.
        assert [scene.way(f"bob@{domain}") for domain in (parent, child)] == [RELAY, RELAY]


@pytest.mark.parametrize("key", ["{domain}", ".peer.test", "*"])
def test_transport_entries_win_whenever_they_are_added(scene, host, domain, key):
    table = host.table("transport", "")
    with scene.changed(transport_maps=f"{table}, {host.postconf('-h', 'transport_maps')}"):
        assert scene.way(f"bob@{domain}") == MILTER
        host.table("transport", f"{key.format(domain=domain)} smtp:{scene.relay}")
        if key == "*":  # Postfix reads this entry only now and then
            host.reload_postfix()
        assert scene.way(f"carol@{domain}") == RELAY
        scene.wait_for_route(domain, listed=False)
        fresh = scene.new_domain()
        assert scene.way(f"bob@{fresh}") == (TRANSPORT if key == "{domain}" else RELAY)
    scene.wait_for_route(domain)


@pytest.mark.parametrize(
    ("kind", "entry"), [("lmdb", "carol@{} smtp:{}"), ("regexp", "/^carol@{}$/ smtp:{}")]
)
def test_an_entry_for_an_address_takes_only_that_address(scene, host, domain, kind, entry):
    table = host.table("addresses", entry.format(domain, scene.relay), kind)
    with scene.changed(transport_maps=f"{table}, {host.postconf('-h', 'transport_maps')}"):
        ways = scene.ways(host.send([f"bob@{domain}", f"carol@{domain}"]))
    assert ways == {f"bob@{domain}": MILTER, f"carol@{domain}": RELAY}


def test_a_table_listed_after_ours_wins_too(scene, host, domain):
    table = host.table("later", f"{domain} smtp:{scene.relay}")
    with scene.changed(transport_maps=f"{host.postconf('-h', 'transport_maps')}, {table}"):
        assert scene.way(f"bob@{domain}") == RELAY


@pytest.mark.parametrize("rule", ["transport_maps", "relayhost"])
def test_a_pending_delivery_follows_a_new_rule(scene, host, domain, rule):
    with scene.answering(answers.problem(503, "temporary_failure")):
        tag = host.send(f"bob@{domain}")
        host.wait_for_deferral(f"bob@{domain}")
        ours = host.postconf("-h", "transport_maps")
        value = scene.relay if rule == "relayhost" else f"{ours}, inline:{{*=smtp:{scene.relay}}}"
        with scene.changed(**{rule: value}):
            if rule == "transport_maps":
                scene.wait_for_route(domain, listed=False)
                host.reload_postfix()  # or Postfix uses its last answer for 30 seconds
            scene.drain()
            assert [way for way, _, _ in scene.copies(tag) if way in (RELAY, SMTP)] == [RELAY]


def test_the_fallback_is_not_a_change_of_route(scene, old):
    scene.wait_for_route(old)
    assert scene.way(f"bob@{old}") == FALLBACK
    assert old in scene.host.routes()
