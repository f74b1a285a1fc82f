import os
import re

import pytest

from idmx_milter.postfix.sockets import has_listener, listening_process
from tests.lab import answers, wait_for

OWN_SETTINGS = {
    "smtpd_milters": "inet:127.0.0.1:8891",
    "milter_default_action": "accept",
    "relay_domains": "$transport_maps",
    "mailbox_size_limit": "20000000",
}


def configuration(host):
    return host.postconf("-n"), host.postconf("-M")


def files(host):
    return {path: path.read_bytes() for path in host.config_dir.iterdir()}


@pytest.fixture
def host(lab, request):
    """Not set up yet, with settings of its own."""
    name = re.sub(r"[^a-z]", "", request.node.name)[4:24]
    host = lab.host(f"{name}.test", sends=True, receives=True, main=OWN_SETTINGS, start=False)
    host.postconf(transport_maps=host.table("transport", "partner.test smtp:[gateway.test]"))
    submission = "smtpd -o {smtpd_milters = inet:127.0.0.1:8891, inet:127.0.0.1:8892}"
    host.postconf("-M", f"submission/inet=submission inet n - y - - {submission}")
    host.postconf("-M", "10025/inet=10025 inet n - y - - smtpd -o smtpd_milters=")
    return host


def test_a_dry_run_shows_the_change_and_makes_none(host):
    before = files(host)
    shown = host.cli("setup", "--dry-run").stdout
    assert "- smtpd_milters = inet:127.0.0.1:8891\n+ smtpd_milters = inet:127.0.0.1:8891," in shown
    assert files(host) == before
    assert not host.state_dir.exists()


def test_setup_wires_once_and_undo_restores_everything(host):
    before = configuration(host)
    printed = host.cli("setup").stdout
    assert "message_size_limit is now 28311552" in printed
    assert f"_idmx.{host.domain}. IN TYPE64 \\# " in printed
    assert host.postconf("-Ph", "submission/inet/smtpd_milters").endswith("8892, $idmx_milter")
    assert host.postconf("-Ph", "10025/inet/smtpd_milters") == ""
    assert "pipemap" not in host.postconf("-xh", "relay_domains", "address_verify_transport_maps")
    assert host.postconf("-h", "mailbox_size_limit") == "28311552"
    wired = files(host)
    assert "nothing changed" in host.cli("setup").stdout
    assert files(host) == wired
    host.cli("setup", "--undo")
    assert configuration(host) == before
    assert "nothing to undo" in host.cli("setup", "--undo").stdout


def test_settings_that_were_restored_under_a_running_postfix_come_into_force(host):
    host.start()
    assert "nothing changed" in host.cli("setup").stdout
    backup = files(host)
    host.cli("setup", "--undo")
    sockets = [host.queue_dir / "public" / name for name in ("idmx-in", "idmx-fallback")]
    host.reload_postfix()
    assert not any(map(has_listener, sockets))
    for path, content in backup.items():
        path.write_bytes(content)
    assert "wired already; reloaded it" in host.cli("setup").stdout
    wait_for(lambda: all(map(listening_process, sockets)), "Postfix to offer our services")


def test_later_edits_survive_setup_and_undo(host):
    host.cli("setup")
    host.postconf(
        smtpd_milters=host.postconf("-h", "smtpd_milters") + ", inet:127.0.0.1:11332",
        transport_maps=host.postconf("-h", "transport_maps") + ", inline:{x.test=local:}",
        message_size_limit="50000000",
        mailbox_size_limit="0",
    )
    host.postconf("-P", "idmx-in/unix/smtpd_helo_restrictions=permit")
    host.cli("setup")
    assert host.postconf("-h", "smtpd_milters").endswith("inet:127.0.0.1:11332, $idmx_milter")
    assert host.postconf("-Ph", "idmx-in/unix/smtpd_helo_restrictions") == "permit"
    assert "x.test" in host.postconf("-xh", "address_verify_transport_maps")
    host.cli("setup", "--undo")
    assert host.postconf("-h", "smtpd_milters") == "inet:127.0.0.1:8891, inet:127.0.0.1:11332"
    assert host.postconf("-h", "transport_maps").endswith("/transport, inline:{x.test=local:}")
    assert host.postconf("-h", "message_size_limit") == "50000000"
    assert "idmx" not in "".join(configuration(host)).replace(str(host.lab.directory), "")


def test_a_failure_rolls_back(host, monkeypatch):
    host.start_postfix()
    before = files(host)
    tools = host.directory / "tools"
    tools.mkdir()
    (tools / "postfix").write_text(
        '#!/bin/sh\n[ "$3" = reload ] && { echo "reload is broken" >&2; exit 1; }\nexit 0\n'
    )
    (tools / "postfix").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    done = host.cli("setup", check=False)
    assert done.returncode == 1
    assert "reload is broken; main.cf and master.cf are as they were" in done.stderr
    assert files(host) == before


def test_without_domains_it_proposes_those_of_postfix(lab):
    main = {"mydestination": "$myhostname localhost localhost.$mydomain Second.Test"}
    host = lab.host("fresh.test", main=main, start=False)
    host.config_file.write_text("# my note\n" + host.config_file.read_text())
    printed = host.cli("setup").stdout
    assert re.findall(r"s1\._idmxkey\.(\S+)\. IN TXT", printed) == ["fresh.test", "second.test"]
    assert host.config_file.read_text().startswith("# my note\n")
    assert (host.directory / "keys/second.test.s1.pem").stat().st_mode & 0o777 == 0o600
    assert "nothing changed" in host.cli("setup").stdout


def test_a_bad_configuration_gets_one_clear_message(host):
    host.config_file.write_text('[outbound]\nmod = "on"\n')
    for command in ("setup", "milter", "policy", "bridge", "status"):
        done = host.cli(command, check=False)
        assert done.returncode == 1
        assert done.stderr.splitlines() == [
            f"postfix-idmx: {host.config_file}: outbound.mod: unknown setting; did you mean 'mode'?"
        ]


def test_undo_with_mail_queued_loses_and_strands_nothing(lab):
    sender = lab.host("leaving.test", sends=True, config={"testing": {"first_retry": "1h"}})
    mx = lab.host("mx.test", catch_all=True)
    lab.receiver("down.test", mx=mx, up=False)
    refusing = lab.receiver("refusing.test", answers.each("deferred", "mailbox_full"), mx=mx)
    lab.receiver("later.test", capabilities=answers.capabilities(versions=["v2"]))
    lab.dns.set("later.test", "MX", "10 mx.later.test.")
    lab.new_address("mx.later.test")
    lab.dns.publish()
    tags = {name: sender.send(f"bob@{name}.test") for name in ("down", "refusing", "later")}
    for name in tags:
        sender.wait_for_deferral(f"bob@{name}.test")
    wait_for(lambda: sender.log_lines("relay=none", "mx.later.test"))
    refusing.answers = [answers.each("rejected", "recipient_not_found")]

    printed = sender.cli("setup", "--undo").stdout

    assert re.search(r"These now go by SMTP:\n  \w+  bob@down.test\n\n", printed)
    assert "idmx-smtp stays in master.cf" in printed
    sender.milter.kill()
    sender.policy.kill()
    [bounce] = sender.wait_for_mail(tags["refusing"])
    assert bounce.report[0]["Status"] == "5.1.1"
    mx.wait_for_mail(tags["down"])
    lab.dns.set("later.test", "MX", f"10 {mx.hostname}.")
    sender.tool("postqueue", "-f")
    sender.drain()
    mx.drain()
    assert [len(mx.mail(tag)) for tag in tags.values()] == [1, 0, 1]
    sender.cli("setup", "--undo")
    assert "idmx" not in sender.postconf("-M")
