"""A sender's own route counts for that sender, and every fallback takes Postfix's route."""

import pytest

from tests.lab.scene import BY_SMTP, FALLBACK, MILTER, RELAY, SMTP, TRANSPORT

BY_IDMX = (MILTER, TRANSPORT)
STRICT = (
    "strict unix - - y - - smtp -o smtp_tls_security_level=encrypt -o smtp_helo_name=strict.a.test"
)
SENDERS = ["alice@a.test", "bob@a.test", "Bob+x@A.test", "carol@a.test", "", "x@b.test"]


def run_setup(host):
    host.cli("setup")
    host._age_main_cf()
    host.reload_postfix()


@pytest.mark.parametrize(
    ("parameter", "kind", "entries"),
    [
        ("relayhost", "lmdb", "bob@a.test {relay}"),
        ("relayhost", "lmdb", "@a.test {relay}\ncarol@a.test DUNNO\n<> {relay}"),
        ("relayhost", "lmdb", "bob {relay}"),
        ("default_transport", "regexp", "/^bob/ smtp:{relay}\n/^@/ error:no\n/./ smtp:"),
    ],
)
def test_each_sender_goes_the_way_that_postfix_would_choose(
    scene, host, peer, parameter, kind, entries
):
    """Postfix itself shows the way, by what it does for a domain without IDMX."""
    table = host.table("senders", entries.format(relay=scene.relay), kind)
    with scene.changed(recipient_delimiter="+", **{f"sender_dependent_{parameter}_maps": table}):
        recipients, relayed = [f"bob@{peer}", "bob@plain.test"], []
        for sender in SENDERS:
            to_peer, usual = map(scene.ways(host.send(recipients, sender=sender)).get, recipients)
            relayed.append(usual == RELAY)
            expected = BY_SMTP if sender == "x@b.test" else BY_IDMX
            assert to_peer == RELAY if usual == RELAY else to_peer in expected, sender
    assert set(relayed) == {True, False}


def test_a_senders_transport_keeps_its_tls_level_and_rewrites_once(scene, host, peer, old):
    checks = host.table("marks", "/^Subject:/ PREPEND X-Checked: yes", "regexp")
    main = {"sender_dependent_default_transport_maps": "inline:{bob@a.test=strict:}"}
    with scene.changed(STRICT, smtp_header_checks=checks, **main):
        assert "lack the SMTP client's clone" in host.cli("doctor", check=False).stdout
        run_setup(host)
        for domain, override in ((peer, False), (old, True)):
            scene.wait_for_route(domain)
            with scene.configured(outbound={"override_relayhost": override}):
                tag = host.send(f"bob@{domain}", sender="bob@a.test")
                assert scene.ways(tag) == {f"bob@{domain}": FALLBACK}
            mail = scene.only_copy(tag)
            assert mail.fields("Received")[0].startswith("from strict.a.test ")
            assert mail.fields("X-Checked") == ["yes"]
            assert "strict" not in " ".join(mail.fields("Received")[1:])
        assert scene.way(f"bob@{peer}") == TRANSPORT
        host.postconf(smtp_discard_ehlo_keywords="starttls")
        host.reload_postfix()
        tag = host.send(f"clear@{peer}", sender="bob@a.test")
        host.wait_for_deferral(f"clear@{peer}", "TLS is required")
        assert not list(scene.copies(tag))


def test_with_the_override_the_fallback_takes_the_default_transports_next_hop(scene, domain, old):
    with (
        scene.configured(outbound={"override_relayhost": True}),
        scene.changed(default_transport=f"smtp:{scene.relay}"),
    ):
        assert scene.way(f"bob@{domain}") in BY_IDMX
        assert scene.way(f"bob@{old}") == RELAY


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"overrides": ["idmx-fallback/unix/smtpd_data_restrictions="]}, "cannot take the route"),
        ({"smtp_generic_maps": "inline:{x@a.test=y@a.test}"}, "would hide the sender"),
    ],
)
def test_where_a_senders_route_cannot_be_kept_mail_stays_with_postfix(scene, host, change, reason):
    table = f"inline:{{bob@a.test={scene.relay}}}"
    with scene.changed(sender_dependent_relayhost_maps=table, **change):
        domain = scene.new_domain()
        assert scene.way(f"bob@{domain}") == SMTP
        assert scene.way(f"bob@{domain}", sender="bob@a.test") == RELAY
        assert reason in host.cli("doctor", check=False).stdout


def test_generic_maps_may_not_hide_the_sender_from_its_login(scene, host):
    with (
        scene.configured(outbound={"override_relayhost": True}),
        scene.changed(
            relayhost=scene.relay,
            smtp_generic_maps="inline:{bob@a.test=ops@a.test}",
            smtp_sasl_auth_enable="yes",
            smtp_sender_dependent_authentication="yes",
            smtp_sasl_password_maps="inline:{carol@a.test=carol:secret}",
        ),
    ):
        assert "would hide the sender" in host.cli("discover", "x.old.test", check=False).stdout
        mail = scene.only_copy(host.send("bob@x.old.test", sender="bob@a.test"))
        assert b"idmx-fallback" not in mail.head


def test_a_paused_transport_is_not_bypassed_by_its_clone(scene, host, peer):
    checks = host.table("marks", "/^Subject:/ PREPEND X-Checked: yes", "regexp")
    main = {"sender_dependent_default_transport_maps": "inline:{bob@a.test=strict:}"}
    with scene.changed(STRICT, smtp_header_checks=checks, defer_transports="strict", **main):
        run_setup(host)
        scene.wait_for_route(peer)
        tag = host.send(f"paused@{peer}", sender="bob@a.test")
        host.wait_for_deferral(f"paused@{peer}", "deferred transport")
        assert not list(scene.copies(tag))
        host.tool("postqueue", "-f")  # which lifts the pause for what is queued
        assert scene.ways(tag) == {f"paused@{peer}": FALLBACK}
        host.postconf(defer_transports="strict idmx-smtp-strict")
        host.reload_postfix()
        tag = host.send(f"both@{peer}", sender="bob@a.test")
        host.wait_for_deferral(f"both@{peer}", "deferred transport")
        host.tool("postqueue", "-f")
        assert scene.only_copy(tag).fields("X-Checked") == ["yes"]


def test_verp_mail_takes_the_route_of_the_sender_that_it_was_made_from(scene, host, peer):
    with scene.changed(
        sender_dependent_relayhost_maps=f"inline:{{list@a.test={scene.relay}}}",
        virtual_alias_maps=f"inline:{{team@alias.test=member@{peer}}}",
    ):
        scene.wait_for_route(peer)
        for sender, expected in (("list@a.test", RELAY), ("list-news@a.test", TRANSPORT)):
            for delimiters in ("-=", "+="):
                options = {"sender": sender, "by": "sendmail", "options": [f"-XV{delimiters}"]}
                assert scene.way(f"b-ob@{peer}", **options) == expected, options
        options = {"sender": "list@a.test", "by": "sendmail", "options": ["-XV-="]}
        assert scene.way("bob@plain.test", **options) == RELAY
        assert scene.ways(host.send("team@alias.test", **options)) == {f"member@{peer}": RELAY}
