"""Our layer on a Postfix image, from its first start to its removal. The tests run in order."""

import re
from pathlib import Path

import pytest

from tests.containers.container import LAYERED, STOCK, Container
from tests.lab import wait_for
from tests.lab.namespace import run

MANUAL = Path(__file__).parents[2] / "docs" / "containers.md"


@pytest.fixture(scope="module")
def peer(lab):
    return lab.host("b.test", sends=True, receives=True)


@pytest.fixture(scope="module")
def outside(lab):
    return lab.host("outside.test", catch_all=True)


@pytest.fixture(scope="module")
def plain(lab):
    return lab.host("plain.test")


@pytest.fixture(scope="module")
def server(lab, peer):
    return Container(lab)


@pytest.fixture(autouse=True)
def log_after_a_failure(request, server):
    failures = request.session.testsfailed
    yield
    if request.session.testsfailed > failures:
        print("\n".join(server.log().splitlines()[-60:]))


def arrival(receiver, tag):
    [mail] = receiver.wait_for_mail(tag)
    return "IDMX" if mail.by_idmx else "SMTP"


def both_ways(server, peer):
    return [
        arrival(peer, server.send("bob@b.test")),
        arrival(server, peer.send("alice@example.org")),
    ]


def edit_config(server, old, new):
    path = server.volumes["config"] / "config.toml"
    text, count = re.subn(old, new, path.read_text(), count=1, flags=re.MULTILINE)
    assert count
    path.write_text(text)


def held_mail(server):
    """A message that Postfix has queued, and of which our daemons know nothing yet."""
    server.sh("postconf -c /opt/stack/postfix -e defer_transports=idmx,smtp")
    server.sh("postfix -c /opt/stack/postfix reload; sleep 1")
    tag = server.send("carol@b.test")
    server.wait_for_deferral("carol@b.test")
    return tag


def fallback_mail(lab, server, domain):
    """A message that has fallen back to SMTP, and waits for a mail exchanger that is down."""
    lab.receiver(domain)
    lab.dns.set(domain, "MX", f"10 mx.{domain}.")
    lab.dns.set(f"mx.{domain}", "A", lab.new_address())
    server.sh(f"postfix-idmx discover {domain}")
    server.sh(f"sendmail -f stranger@c.test zoe@{domain}", stdin=f"Subject: {domain}\n\nHello.\n")
    server.wait_for_deferral(f"zoe@{domain}", "Connection refused")
    assert "content_filter: idmx-smtp" in server.sh(
        "find /var/spool/postfix/deferred -type f -exec postcat -e {} +"
    )


def assert_it_leaves(lab, server, outside, domain):
    lab.dns.set(domain, "MX", f"10 {outside.hostname}.")

    def arrived():
        server.sh("postkick public pickup W || true; postqueue -f")
        return outside.mail(f"Subject: {domain}")

    assert len(wait_for(arrived, f"the mail for {domain}")) == 1


def test_without_a_volume_postfix_runs_alone_and_the_log_says_why(server, peer):
    server.replace(LAYERED, without=["config"])
    assert "/etc/postfix-idmx is not on a volume" in server.log()
    assert both_ways(server, peer) == ["SMTP", "SMTP"]
    server.sh("postfix-idmx container status", status=1)


def test_the_first_start_sets_up_sending_and_one_command_receiving(lab, server, peer):
    server.replace(LAYERED)
    assert "Publish the records" in server.log()
    edit_config(server, "^#allow_networks.*", f'allow_networks = ["{lab.NETWORKS[0]}"]')
    peer.publish_records(server.sh("postfix-idmx setup --receive"))
    peer.cli("discover", "example.org")
    server.sh("postfix-idmx discover b.test")
    assert both_ways(server, peer) == ["IDMX", "IDMX"]
    assert server.sh("postfix-idmx container status").count("running, process") == 4


def test_each_line_of_ours_reaches_the_containers_log_once(server):
    pids = server.daemons()
    assert sorted(pids.values()) == ["bridge", "milter", "policy"]
    for pid, daemon in pids.items():
        assert server.log().count(f"postfix-idmx/{daemon}[{pid}]: started, version") == 1


def test_one_command_reloads_or_restarts_and_the_health_check_sees_a_dead_daemon(server, peer):
    before = server.daemons()
    server.sh("postfix-idmx container reload")
    wait_for(lambda: server.log().count(": reloaded /etc/postfix-idmx") == 3, "three reloads")
    assert server.daemons() == before
    server.sh("postfix-idmx container restart")
    after = server.daemons()
    assert len(after) == 3 and not after.keys() & before.keys()
    old, new = (next(p for p in pids if pids[p] == "policy") for pids in (before, after))
    log = server.log()
    assert log.index(f"policy[{new}]: started") < log.index(f"policy[{old}]: stopping")
    [bridge] = (pid for pid, daemon in after.items() if daemon == "bridge")
    server.sh(f"chmod 0 /etc/postfix-idmx/tls; kill -KILL {bridge}")
    assert re.search("bridge +not running", server.sh("postfix-idmx container status", status=1))
    server.sh("chmod 750 /etc/postfix-idmx/tls")
    server.sh("timeout 60 sh -c 'until postfix-idmx container status; do sleep 1; done'")


def test_when_the_stack_starts_postfix_again_each_daemon_still_runs_once(server, peer):
    starts = server.starts()
    server.sh("postfix -c /opt/stack/postfix stop")
    server.wait_for_starts(starts + 1)
    assert sorted(server.daemons().values()) == ["bridge", "milter", "policy"]
    assert both_ways(server, peer) == ["IDMX", "IDMX"]


def test_queued_mail_still_goes_by_idmx_after_a_restart(server, peer):
    tag = held_mail(server)
    server.restart()
    server.sh("postqueue -f")
    assert arrival(peer, tag) == "IDMX"


def test_a_new_container_mends_owners_and_keeps_the_state(server, peer):
    tag = held_mail(server)
    state, config = server.volumes["state"], server.volumes["config"]
    run("chown", "-R", "104:107", state / "outbound", state / "inbound")
    run("chgrp", "-R", "107", state, config / "keys", config / "tls")
    server.replace(LAYERED)
    log = server.log()
    assert log.index("Running: milter, policy") < log.index("daemon started -- version")
    assert "had other owners" in log
    server.sh("postqueue -f")
    assert arrival(peer, tag) == "IDMX"
    assert both_ways(server, peer) == ["IDMX", "IDMX"]


def test_mail_that_the_stock_image_queued_meanwhile_is_not_signed(server, peer):
    server.replace(STOCK)
    tag = held_mail(server)
    server.replace(LAYERED)
    server.sh("postqueue -f")
    assert arrival(peer, tag) == "SMTP"
    assert both_ways(server, peer) == ["IDMX", "IDMX"]


def test_a_typo_stops_no_mail_and_is_named(lab, server, peer, plain, outside):
    fallback_mail(lab, server, "typo.test")
    edit_config(server, "^allow_networks", "alow_networks")
    running = server.daemons()
    assert "alow_networks" in server.sh("postfix-idmx container restart", status=1)
    assert server.daemons() == running
    server.replace(LAYERED)
    assert "alow_networks" in server.log()
    assert arrival(peer, server.send("bob@b.test")) == "SMTP"
    assert arrival(server, plain.send("alice@example.org")) == "SMTP"
    assert_it_leaves(lab, server, outside, "typo.test")
    edit_config(server, "^alow_networks", "allow_networks")


def test_a_missing_state_volume_stops_no_mail_and_is_named(server, peer):
    server.replace(LAYERED, without=["state"])
    assert "/var/lib/postfix-idmx is not on a volume" in server.log()
    server.sh("postfix-idmx discover b.test")
    assert both_ways(server, peer) == ["IDMX", "IDMX"]


def test_it_works_with_postfix_as_process_1_and_no_syslog(server, peer):
    server.replace(LAYERED, "sh", "/opt/stack/start", "/dev/stdout")
    assert server.sh("cat /proc/1/comm") == "master\n"
    server.sh("postfix-idmx container restart")
    wait_for(lambda: len(re.findall(r"milter.\d+.: started", server.log())) == 2, "both lines")
    assert both_ways(server, peer) == ["IDMX", "IDMX"]


def test_undo_lasts_and_leaves_no_mail_that_needs_us(lab, server, peer, outside):
    fallback_mail(lab, server, "undo.test")
    server.sh("postfix-idmx setup --undo")
    assert not server.daemons()
    server.replace(STOCK)
    assert_it_leaves(lab, server, outside, "undo.test")
    server.replace(LAYERED)
    assert not server.daemons()
    assert "IDMX is off" in server.sh("postfix-idmx container status")
    assert arrival(peer, server.send("bob@b.test")) == "SMTP"
    server.sh("postfix-idmx setup")
    assert both_ways(server, peer) == ["IDMX", "IDMX"]


def test_going_back_to_the_stock_image_without_undo(lab, server, peer, plain, outside):
    fallback_mail(lab, server, "stock.test")
    server.replace(STOCK)
    assert arrival(peer, server.send("bob@b.test")) == "SMTP"
    assert arrival(server, plain.send("alice@example.org")) == "SMTP"
    [command] = re.findall(
        r"(?m)^docker compose exec mailserver (sh -c .*postsuper .*)$", MANUAL.read_text()
    )
    server.sh(command)
    assert_it_leaves(lab, server, outside, "stock.test")
