"""The package's life on one machine, in order, by the commands of docs/install.md.

`make test-deb` runs this. With `TESTS=-s` it shows what a user would see.
"""

import json
import re
import smtplib
import ssl
import time

import pytest

from tests.deb.machine import ADDRESS, SETTINGS
from tests.deb.steps import CONFIG, DAEMONS, allow_the_lab, arrival, both_ways, follow
from tests.lab import compose, memcache, new_tag, wait_for

pytestmark = pytest.mark.usefixtures("journal_after_a_failure")


def test_installing_changes_nothing_and_removing_at_once_works(machine, peer):
    follow(machine, "Install the package")
    machine.sh("apt-get purge postfix-idmx")
    follow(machine, "Install the package")
    assert machine.sh(SETTINGS) == machine.stock_settings
    for daemon in DAEMONS:
        assert machine.unit(daemon, "UnitFileState") == "disabled"
        assert machine.unit(daemon, "ActiveState") == "inactive"
    assert both_ways(machine, peer) == {"SMTP"}


def test_setup_sends_over_idmx_but_signs_nothing_from_an_older_session(machine, peer):
    machine.sh("echo 'forward: bob@b.test' >>/etc/aliases; newaliases")
    with smtplib.SMTP(ADDRESS, 25, "stranger.test", 120) as session_from_before:
        session_from_before.ehlo()
        peer.publish_records(follow(machine, "Send"))
        allow_the_lab(machine, peer)
        machine.sh("postfix-idmx key show; postfix-idmx discover b.test")
        forged = compose("alice@example.org", tag := new_tag())
        session_from_before.sendmail("alice@example.org", "forward@example.org", forged)
        [mail] = peer.wait_for_mail(tag)
        assert not mail.by_idmx
        wait_for(lambda: "before Postfix marked" in machine.log(), "the reason")
    wait_for(lambda: arrival(machine, peer, "carol@b.test") == "IDMX", "signing to start")
    follow(machine, "Publish the key")
    assert machine.unit("bridge", "ActiveState") == "inactive"
    for by in ("submit", "sendmail"):
        assert arrival(machine, peer, "bob@b.test", by=by) == "IDMX"
    assert "postfix-idmx/milter" in machine.log()
    assert machine.sh("postfix check") == ""


def test_it_receives_with_a_certificate_from_certbot(machine, peer):
    peer.publish_records(follow(machine, "Receive"))
    follow(machine, "Publish the endpoint")
    peer.cli("discover", "example.org")
    assert both_ways(machine, peer) == {"IDMX"}
    machine.sh("postfix-idmx status; postfix-idmx discover b.test", show=True)


def test_a_renewed_certificate_is_served_without_a_restart(machine, peer):
    process, old = machine.unit("bridge", "MainPID"), ssl.get_server_certificate((ADDRESS, 443))
    machine.sh("certbot renew --force-renewal --no-random-sleep-on-renew")
    new = machine.path("/etc/letsencrypt/live/idmx.example.org/cert.pem").read_text()
    assert new != old
    wait_for(lambda: ssl.get_server_certificate((ADDRESS, 443)) == new, "the new certificate")
    assert machine.unit("bridge", "MainPID") == process
    assert arrival(peer, machine, "alice@example.org") == "IDMX"


@pytest.mark.parametrize(
    ("daemon", "user", "readable"),
    [
        ("milter", "postfix-idmx", {"keys/example.org.s1.pem", "outbound"}),
        ("policy", "postfix-idmx", {"outbound"}),
        ("bridge", "postfix-idmx-bridge", {"tls/privkey.pem", "inbound"}),
    ],
)
def test_each_daemon_has_only_its_own_files(machine, daemon, user, readable):
    process = machine.unit(daemon, "MainPID")
    assert machine.sh(f"stat -c %U /proc/{process}").strip() == user
    found = machine.sh(f"""
        for path in /etc/postfix-idmx/*/* /var/lib/postfix-idmx/*bound; do
            nsenter -m -t {process} setpriv --reuid {user} --regid {user} --init-groups \\
                test -r $path && echo ${{path#*/postfix-idmx/}} || true
        done
    """)
    assert set(found.split()) - {"tls/fullchain.pem"} == readable


def test_systemd_finds_the_units_sound(machine):
    for unit in (f"postfix-idmx-{daemon}.service" for daemon in (*DAEMONS, "stand-in@once")):
        assert machine.sh(f"systemd-analyze verify --man=no {unit}") == ""
        print(machine.sh(f"systemd-analyze security --threshold=20 {unit}").splitlines()[-1])


def test_the_units_allow_sendmail_injection_postlogd_and_metrics(machine, peer):
    machine.sh(f"""
        cp {CONFIG} saved.toml
        printf 'inject = "sendmail"\\n[metrics]\\nlisten = "127.0.0.1:9464"\\n' >>{CONFIG}
        postconf maillog_file=/var/log/postfix.log
        systemctl restart postfix
        postfix-idmx setup
        systemctl restart 'postfix-idmx-*'
    """)
    assert both_ways(machine, peer) == {"IDMX"}
    log = machine.path("/var/log/postfix.log")
    wait_for(lambda: re.search("postfix-idmx/bridge.*status=accepted", log.read_text()), "the log")
    fetch = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"
    for port, metric in enumerate(("idmx_recipients", "idmx_policy_", "idmx_bridge_"), 9464):
        assert metric in machine.sh(f"python3 -c '{fetch}' http://127.0.0.1:{port}/metrics")
    machine.sh(f"cp saved.toml {CONFIG}; postconf -X maillog_file; postfix-idmx setup")


def test_the_milter_reads_tables_that_only_postfix_may(machine):
    def routed():
        with memcache.connect(machine) as link:
            return memcache.ask(link, b"b.test")

    machine.sh("""
        cd /etc/postfix
        echo 'b.test smtp:[mx.b.test]' >own
        postmap own
        chown root:postfix own own.db
        chmod 640 own own.db
        postconf "transport_maps = hash:/etc/postfix/own, $(postconf -h transport_maps)"
        postfix reload
    """)
    wait_for(lambda: not routed(), "the operator's route to win", 90)
    machine.sh("cd /etc/postfix; : >own; postmap own; postfix reload")
    wait_for(routed, "the route to come back", 90)
    machine.sh("""
        postconf "transport_maps = $(postconf -h transport_maps | cut -d' ' -f2-)"
        postfix reload
    """)


def test_all_comes_back_after_a_reboot(machine, peer):
    machine.reboot()
    assert [machine.unit(daemon, "NRestarts") for daemon in DAEMONS] == ["0"] * 3
    assert both_ways(machine, peer) == {"IDMX"}
    machine.sh("postfix-idmx doctor")


def test_the_milter_delivers_while_the_author_waits(machine, peer):
    def direct():
        time.sleep(2)  # a route must be 30 s old; this only spaces the messages
        assert arrival(machine, peer, "bob@b.test") == "IDMX"
        return re.search("postfix-idmx/milter.*status=sent", machine.log())

    wait_for(direct, "a direct delivery", 90)


def hold_one(machine, peer):
    """Stops the peer's bridge, and returns the tag of a message that waits for it."""
    peer.bridge.stop()
    tag = machine.send("carol@b.test")
    machine.wait_for_deferral("carol@b.test")
    return tag


def test_an_upgrade_restarts_the_daemons_and_keeps_everything(lab, machine, peer):
    def kept():
        status = json.loads(machine.sh("postfix-idmx status --json"))
        files = machine.sh(f"cat /etc/postfix-idmx/keys/* {CONFIG}; {SETTINGS}")
        stores = machine.sh(
            "find /var/lib/postfix-idmx -name '*.sqlite*' ! -name '*-*' -printf '%i %p\n'"
        )
        assert "/inbound/" in stores
        held, routes = status["held"], status["routes"]
        return files, stores, [each["queue_id"] for each in held], [r["domain"] for r in routes]

    tag = hold_one(machine, peer)
    before, processes = kept(), [machine.unit(daemon, "MainPID") for daemon in DAEMONS]
    assert all(before)
    machine.sh("""
        dpkg-deb --raw-extract postfix-idmx_*.deb next
        rm postfix-idmx_*.deb
        sed -i 's/^Version: .*/&.1/' next/DEBIAN/control
        dpkg-deb -Znone --build next .
    """)
    # Without the page's `doctor`, which would report that the only receiver is down.
    assert "Unpacking postfix-idmx" in machine.sh("apt install ./postfix-idmx_*.deb")
    assert kept() == before
    for daemon, old in zip(DAEMONS, processes, strict=True):
        assert machine.unit(daemon, "MainPID") not in (old, "0")
        assert machine.unit(daemon, "UnitFileState") == "enabled"
    peer.bridge.start()
    # Postfix would wait five minutes, so this is the new milter keeping the old one's schedule.
    wait_for(lambda: peer.mail(tag), "the retry", 200)
    machine.drain()
    peer.drain()
    assert [mail.by_idmx for mail in peer.mail(tag)] == [True]


def test_it_is_not_removed_if_the_undo_fails(machine, peer):
    machine.sh("cp /etc/postfix/idmx-setup.json .; echo damaged >/etc/postfix/idmx-setup.json")
    assert "stays installed" in machine.sh("! apt-get remove postfix-idmx")
    machine.sh("cp idmx-setup.json /etc/postfix; rm idmx-setup.json")
    assert both_ways(machine, peer) == {"IDMX"}


def test_it_is_not_removed_from_under_another_instance(machine, peer):
    machine.sh("""
        mkdir /etc/postfix-other
        cp -p /etc/postfix/main.cf /etc/postfix/master.cf /etc/postfix-other
        postconf alternate_config_directories=/etc/postfix-other
    """)
    assert "/etc/postfix-other still uses it" in machine.sh("! apt-get remove postfix-idmx")
    machine.sh("rm -r /etc/postfix-other; postconf -X alternate_config_directories")
    machine.sh("postfix-idmx setup")
    assert both_ways(machine, peer) == {"IDMX"}


def assert_plain_postfix_delivers(machine, peer, tags):
    assert machine.sh("postfix check") == ""
    wait_for(lambda: not machine.sh("postqueue -f; postqueue -j"), "the queue to empty", 60)
    peer.drain()
    for tag in tags:
        assert [mail.by_idmx for mail in peer.mail(tag)] == [False]
    assert arrival(machine, peer, "bob@b.test") == "SMTP"
    assert not machine.path("/usr/lib/postfix-idmx").exists()
    assert machine.sh("systemctl list-units --no-legend 'postfix-idmx*'") == ""


def test_removal_with_mail_queued(machine, peer):
    tag = hold_one(machine, peer)
    assert "carol@b.test" in follow(machine, "Remove")
    assert_plain_postfix_delivers(machine, peer, [tag])
    assert machine.sh(SETTINGS) == machine.stock_settings
    assert machine.path("/etc/postfix-idmx/keys/example.org.s1.pem").exists()


def test_installing_again_carries_on_with_the_same_key(machine, peer):
    peer.bridge.start()
    follow(machine, "Install the package")
    assert {machine.unit(daemon, "ActiveState") for daemon in DAEMONS} == {"inactive"}
    assert "Made the key" not in follow(machine, "Send")
    assert both_ways(machine, peer) == {"IDMX"}


def test_a_failing_systemctl_does_not_stop_the_removal(machine, peer):
    with machine.systemctl_without("disable", status=1):
        assert "No disable" in machine.sh("apt-get remove postfix-idmx")
    assert machine.sh("find /etc/systemd/system/*.wants -name 'postfix-idmx*'") == ""
    assert_plain_postfix_delivers(machine, peer, [])
    follow(machine, "Install the package")
    follow(machine, "Send")
    assert both_ways(machine, peer) == {"IDMX"}


def test_purge_with_held_and_fallen_back_mail_queued(machine, peer):
    held = hold_one(machine, peer)
    peer.stop_postfix()
    # There is no key for this sender, so it falls back at once, and then finds no MX listening.
    machine.sh("echo Subject: unsigned | sendmail -f carol@elsewhere.test dave@b.test")
    machine.wait_for_deferral("dave@b.test")
    printed = follow(machine, "Purge")
    assert "Deleting the private key /etc/postfix-idmx/keys/example.org.s1.pem" in printed
    assert "idmx-smtp stays" in printed
    peer.start_postfix()
    assert_plain_postfix_delivers(machine, peer, [held, "unsigned"])
    machine.sh("postconf -MX idmx-smtp/unix")
    assert machine.sh(SETTINGS) == machine.stock_settings
    assert (
        machine.sh("find /etc /usr /var -xdev -name '*postfix-idmx*' -o -name 'idmx-*.json'") == ""
    )
