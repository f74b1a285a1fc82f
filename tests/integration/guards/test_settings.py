"""Settings of Postfix that keep every domain off IDMX."""

import smtplib

import pytest

from tests.lab import OUTSIDE, answers, wait_for
from tests.lab.scene import FALLBACK, MILTER, RELAY, SMTP, TRANSPORT


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("relayhost", "{}"),
        ("default_transport", "smtp:{}"),
        ("sender_dependent_relayhost_maps", "inline:{{@a.test={}}}"),
        ("sender_dependent_default_transport_maps", "inline:{{@a.test=smtp:{}}}"),
    ],
)
def test_a_smart_host_gets_the_mail_that_it_got_before(scene, domain, parameter, value):
    with scene.changed(**{parameter: value.format(scene.relay)}):
        assert scene.way(f"bob@{domain}") == RELAY
        assert scene.way(f"bob@{scene.new_domain()}") == RELAY


def test_with_the_override_only_the_fallback_uses_relayhost(scene, domain, old):
    with (
        scene.configured(outbound={"override_relayhost": True}),
        scene.changed(relayhost=scene.relay),
    ):
        assert scene.way(f"bob@{domain}") == MILTER
        assert scene.way(f"bob@{old}") == RELAY


def test_not_even_the_override_opens_a_host_that_must_not_send(scene, host, domain):
    with (
        scene.configured(outbound={"override_relayhost": True}),
        scene.changed(default_transport="discard:this is a staging host"),
    ):
        assert scene.ways(host.send(f"bob@{domain}")) == {}


def test_a_table_that_cannot_be_read_leaves_the_domain_to_postfix(scene, host):
    domain = scene.new_domain()
    with scene.changed(smtp_tls_policy_maps=f"lmdb:{host.config_dir}/missing"):
        tag = host.send(f"bob@{domain}")
        host.wait_for_deferral(f"bob@{domain}", "TLS configuration problem")
        assert not list(scene.copies(tag))


@pytest.mark.parametrize(
    "setting",
    [
        {"smtp_dns_support_level": "disabled"},
        {"default_filter_nexthop": "[127.0.0.1]:10024"},
        {"parent_domain_matches_subdomains": "transport_maps"},
        {"overrides": ["smtp/unix/smtp_helo_name=other.a.test"]},
        {"overrides": ["smtp/unix/smtp_header_checks=regexp:{{/^X-Secret:/IGNORE}}"]},
    ],
    ids=lambda setting: str(next(iter(setting.items()))),
)
def test_settings_that_idmx_or_its_fallback_would_bypass_withdraw_routes(scene, domain, setting):
    with scene.changed(**setting):
        scene.wait_for_route(domain, listed=False)


def test_relay_domains_from_transport_maps_opens_no_relay(lab, scene, host, domain):
    def assert_closed(server):
        with pytest.raises(smtplib.SMTPRecipientsRefused, match="Relay access denied"):
            server.send(f"bob@{domain}", source=OUTSIDE)

    table = host.table("backup", f"backup.test smtp:{scene.relay}")
    main = {"transport_maps": table, "relay_domains": "$transport_maps"}
    before_setup = lab.host("before.test", sends=True, main=main)
    before_setup.send(f"bob@{domain}")
    assert domain in before_setup.routes()
    assert_closed(before_setup)
    before_setup.send("bob@backup.test", source=OUTSIDE)
    with scene.changed(relay_domains="$transport_maps"):  # written after setup
        assert_closed(host)
        wait_for(lambda: not host.routes(), "all routes to go")
        assert scene.way(f"bob@{scene.new_domain()}") == SMTP
        assert not host.routes()


def test_a_mended_header_check_counts_only_once_setup_has_reloaded(scene, host, domain):
    def way(**options):
        return scene.ways(host.send("fwd@a.test", **options))[f"bob@{domain}"]

    strip = host.table("strip", "/^X-/ IGNORE", "regexp")
    with scene.changed(
        header_checks=strip, virtual_alias_maps=f"inline:{{fwd@a.test=bob@{domain}}}"
    ):
        assert way(source=OUTSIDE) == FALLBACK  # and a cleanup has read the table
        host.table("strip", "/^X-IDMX-Outside:/ DUNNO\n/^X-/ IGNORE", "regexp")
        assert "may still run with header checks" in host.cli("doctor", check=False).stdout
        assert way(source=OUTSIDE) == FALLBACK
        host.cli("setup")
        host.wait_for_border()
        assert (way(), way(source=OUTSIDE)) == (TRANSPORT, FALLBACK)
    host.wait_for_border()


def test_an_option_that_the_queue_managers_resolver_lacks_is_logged(scene, host):
    with scene.changed(overrides=["rewrite/unix/relocated_maps=inline:{x@a.test=y}"]):
        host.wait_for_log("idmx-rewrite lacks the rewrite service's relocated_maps")


def test_an_entry_that_changes_no_route_leaves_idmx_on(scene, host, domain):
    table = host.table("neutral", "* :\n.peer.test :")
    with scene.changed(transport_maps=f"{table}, {host.postconf('-h', 'transport_maps')}"):
        assert scene.way(f"bob@{domain}") == MILTER


@pytest.mark.parametrize(
    "answer", [answers.problem(429, "rate_limited"), answers.each("deferred", "mailbox_full")]
)
def test_a_new_option_of_the_smtp_client_sends_only_new_mail_by_smtp(scene, host, domain, answer):
    with scene.answering(answer):
        waiting = host.send(f"bob@{domain}")
        host.wait_for_deferral(f"bob@{domain}")
        with scene.changed(overrides=["smtp/unix/smtp_helo_name=other.a.test"]):
            tried = len(scene.receiver.posts_of(waiting))
            host.tool("postqueue", "-f")
            [new] = scene.mx.wait_for_mail(host.send(f"carol@{domain}"))
            assert b"from other.a.test" in new.head
            wait_for(lambda: scene.receiver.posts_of(waiting)[tried:], "another attempt")
            scene.receiver.answers = [answers.accept]
            scene.drain()
    assert not scene.mx.mail(waiting)
