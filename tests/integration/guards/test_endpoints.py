"""A record in DNS leads neither round a TLS policy nor into our own network."""

import ipaddress

import pytest

from idmx_milter.net.addresses import may_connect
from tests.lab.scene import BY_SMTP, MILTER, SMTP, TRANSPORT

SECURE = "secure match=mx.plain.test"


@pytest.fixture(scope="module", autouse=True)
def trusted_authority(lab, host):
    host.postconf(smtp_tls_CAfile=lab.ca.certificate)


@pytest.mark.parametrize("key", ["{}", ".peer.test"])
def test_a_tls_policy_keeps_mail_from_an_endpoint_outside_the_domain(scene, host, key):
    domain = scene.routed_domain()
    table = host.table("tls", f"{key.format(domain)} {SECURE}")
    with scene.changed(smtp_tls_policy_maps=table):
        assert scene.way(f"bob@{domain}") in BY_SMTP
        assert scene.way(f"carol@{domain}") in BY_SMTP
        scene.wait_for_route(domain, listed=False)


def test_the_global_level_counts_and_so_does_an_exception_to_it(scene, host):
    protected, excepted = scene.new_domain(), scene.new_domain()
    with scene.changed(
        smtp_tls_security_level="secure",
        smtp_tls_secure_cert_match="mx.plain.test",
        smtp_tls_policy_maps=host.table("tls", f"{excepted} encrypt"),
    ):
        assert scene.way(f"bob@{protected}") == SMTP
        assert scene.way(f"bob@{excepted}") == TRANSPORT


def test_the_obsolete_per_site_table_counts_beside_a_level(scene, host, domain):
    table = host.table("sites", "mx.plain.test MUST")
    with scene.changed(smtp_tls_security_level="may", smtp_tls_per_site=table, smtp_tls_loglevel=1):
        assert scene.way(f"bob@{domain}") in BY_SMTP
        assert host.log_lines("Verified TLS connection established to mx.plain.test")


def test_an_endpoint_inside_the_domain_or_named_in_despite_tls_policy_satisfies_the_policy(scene):
    scene.advertise("peer.test", scene.receiver.name)
    named = scene.new_domain()
    with scene.changed(smtp_tls_policy_maps="static:secure"):
        assert scene.way("bob@peer.test") == TRANSPORT
        with scene.configured(outbound={"despite_tls_policy": [named]}):
            scene.wait_for_way(named, MILTER)


def test_dane_keeps_no_domain_off_idmx_but_a_fingerprint_does(scene, host):
    scene.advertise("peer.test", scene.receiver.name)
    hosted, table = scene.new_domain(), host.table("tls", "peer.test fingerprint match=00:11")
    with scene.changed(smtp_tls_security_level="dane", smtp_tls_policy_maps=table):
        assert scene.way(f"bob@{hosted}") == TRANSPORT
        tag = host.send("pinned@peer.test")
        host.wait_for_deferral("pinned@peer.test", "not verified")
        assert not list(scene.copies(tag))


def test_a_loopback_endpoint_needs_allow_networks(lab, scene):
    lab.dns.set("idmx.inside.test", "A", "127.0.0.7")
    inside = lab.receiver("inside.test", address="127.0.0.7", mx=scene.mx)
    assert scene.way("bob@inside.test") == SMTP
    assert not inside.gets + inside.posts
    with scene.configured(outbound={"allow_networks": ["127.0.0.7/32"]}):
        scene.wait_for_route("inside.test")
        tag = scene.host.send("carol@inside.test")
        assert scene.ways(tag) == {}
        assert len(inside.posts_of(tag)) == 1
    assert scene.way("dave@inside.test") in BY_SMTP
    assert len(inside.posts) == 1


def test_an_address_hint_is_judged_like_an_address_record(lab, scene):
    hinted = lab.receiver("hinted.test", address="127.0.0.8", mx=scene.mx)
    lab.dns.set("_idmx.hinted.test", "SVCB", f"1 {hinted.name}. ipv4hint=127.0.0.8")
    assert scene.way("bob@hinted.test") == SMTP
    assert not hinted.gets + hinted.posts


def test_an_endpoint_on_this_host_is_not_used(lab, scene, host):
    lab.dns.set("idmx.mirror.test", "A", host.address)
    mirror = lab.receiver("mirror.test", address=host.address, mx=scene.mx)
    assert scene.way("bob@mirror.test") == SMTP
    assert not mirror.gets + mirror.posts


NOT_PUBLIC = """
    0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.1.1 172.16.0.1 192.168.0.1 224.0.0.1
    255.255.255.255 :: ::1 fe80::1 fec0::1 fd00::1 ff02::1 ::ffff:10.1.2.3 ::10.1.2.3
    64:ff9b::10.1.2.3 64:ff9b:1::a01:203 2002:a01:203::1
"""


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_addresses_that_are_not_public_are_refused(address):
    assert not may_connect(address, [])


@pytest.mark.parametrize(
    ("address", "allowed"),
    [
        ("1.2.3.4", []),
        ("2a00::1", []),
        ("64:ff9b::1.2.3.4", []),
        ("10.1.2.3", ["fd00::/8", "10.1.0.0/16"]),
        ("::ffff:10.1.2.3", ["10.1.0.0/16"]),
    ],
)
def test_public_and_allowed_addresses_pass(address, allowed):
    assert may_connect(address, map(ipaddress.ip_network, allowed))
