"""What `setup` looks at before it changes anything, and what it proves afterwards."""

import os
import re
import shutil
import socket
import tomllib

import pytest

from tests.integration.cli.breakage import Breakage, issue_by_intermediate
from tests.lab.lab import OUTSIDE


def files(host):
    return {path: path.read_bytes() for path in (*host.config_dir.iterdir(), host.config_file)}


def refusal(host, *options):
    """What `setup` says as it fails, having changed nothing."""
    before = files(host)
    done = host.cli("setup", *options, check=False)
    assert done.returncode == 1, done.stdout
    assert files(host) == before and not host.state_dir.exists()
    return done.stderr


@pytest.fixture(scope="module")
def bare(lab):
    """Never set up."""
    return lab.host("bare.test", sends=True, receives=True, start=False)


@pytest.fixture
def change(lab):
    with Breakage(lab) as change:
        yield change


def test_an_old_postfix_is_refused(bare, tmp_path, monkeypatch):
    real = shutil.which("postconf", path=f"{os.environ['PATH']}:/usr/sbin")
    (old := tmp_path / "postconf").write_text(
        f'#!/bin/sh\n{real} "$@" | sed "s/^mail_version = .*/mail_version = 3.6.4/"\n'
    )
    old.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert "Postfix 3.6.4 is too old" in refusal(bare)
    assert "error   postfix      Postfix 3.6.4 is too old" in bare.cli("doctor", check=False).stdout


def test_a_version_that_main_cf_disguises_is_not(bare, change):
    change.postfix(bare, mail_version="1.0")
    bare.cli("setup", "--dry-run")


@pytest.mark.parametrize(
    "null_client", [{"relayhost": "[127.0.0.1]"}, {"default_transport": "smtp:[127.0.0.1]:25"}]
)
def test_under_postmulti_it_names_the_instance_that_sends(lab, bare, change, null_client):
    filtered = {"default_transport": "smtp:[127.0.0.1]:10025"}
    kind = next(iter(null_client))[:5]
    inner = lab.host(f"in-{kind}.test", main=filtered, start=False)
    outer = lab.host(f"out-{kind}.test", start=False)
    change.postfix(bare, multi_instance_directories=f"{inner.config_dir} {outer.config_dir}")
    bare.cli("setup", "--dry-run")
    change.postfix(bare, master_service_disable="inet", **null_client)
    assert f'config_dir = "{outer.config_dir}"' in refusal(bare)


@pytest.mark.parametrize(
    ("inbound", "cause"),
    [
        ({"listen": "192.0.2.77:443"}, "inbound.listen: 192.0.2.77:443: Cannot assign"),
        ({"listen": "127.0.0.1:4443"}, "Address already in use"),
        ({"private_key": "/none.pem"}, "/none.pem: No such file"),
    ],
)
def test_receive_fails_unless_the_bridge_would_start(bare, change, inbound, cause):
    change.config(bare, inbound=inbound)
    with socket.create_server(("127.0.0.1", 4443)):
        assert cause in refusal(bare, "--receive")
        assert cause in bare.cli("setup", "--dry-run").stdout


def test_receive_fails_on_a_size_limit_that_it_does_not_raise(bare, change):
    change.postfix(bare, "cleanup/unix/message_size_limit=1000000")
    assert "message_size_limit is 1000000" in refusal(bare, "--receive")


@pytest.mark.parametrize("parameter", ["smtpd_tls_CAfile", "smtpd_tls_CApath"])
def test_the_intermediate_may_be_among_postfixs_authorities(lab, parameter):
    host = lab.host(f"{parameter[-4:]}.test", start=False)
    root, intermediate, leaf, key = issue_by_intermediate(host.directory / "t", host.hostname)
    host.configure(outbound={"ca_file": str(root)})
    host.postconf(smtpd_tls_cert_file=leaf, smtpd_tls_key_file=key)
    assert "lacks its intermediate" in refusal(host, "--receive")
    hashed = shutil.copy(intermediate, host.directory / "0123abcd.0")
    host.postconf(**{parameter: hashed if parameter.endswith("file") else host.directory})
    host.cli("setup", "--receive")
    copy = (host.directory / "tls/postfix.pem").read_text()
    assert copy == leaf.read_text() + intermediate.read_text() + key.read_text()


def test_records_follow_this_hosts_place_among_the_mx(lab):
    hosted = "first.test, gated.test, lame.servfail.test, $myhostname"
    main = {"virtual_mailbox_domains": hosted, "relay_domains": "backup.test, theirs.test"}
    main["myorigin"] = "$myhostname"
    config = {"inbound": {"domains": None}}
    host = lab.host("first.test", receives=True, main=main, config=config, start=False)
    lab.new_address("gateway.test")
    for domain in ("gated.test", "theirs.test"):
        lab.dns.set(domain, "MX", "10 gateway.test.", publish=False)
    lab.dns.set("backup.test", "MX", "10 gateway.test.", f"20 {host.hostname}.")
    printed = host.cli("setup").stdout
    assert [line for line in printed.splitlines() if line.startswith("_idmx")] == [
        "_idmx.first.test. IN SVCB 1 idmx.first.test.",
        "_idmx.lame.servfail.test. IN SVCB 1 idmx.first.test.",
        "_idmx.backup.test. IN SVCB 2 idmx.first.test.",
    ]
    assert "No record for gated.test: IDMX mail would bypass its MX, gateway.test." in printed
    assert "Only if this host is the first MX of lame.servfail.test" in printed
    assert "only a backup MX of backup.test" in printed and "inbound.store" in printed

    def said():
        return host.cli("doctor", check=False).stdout

    host.publish_records(printed)
    assert "_idmx.backup.test leads here first" in (alone := said())
    assert "_idmx.mx.first.test" not in alone and "_idmx.gated.test" not in alone
    lab.dns.set("_idmx.backup.test", "SVCB", "1 gateway.test.", "2 idmx.first.test.")
    assert "leads here first" not in said()


def test_a_relayed_domain_gets_a_key_and_a_record_where_its_mail_comes_here_first(lab):
    relayed = "front.test, lists.front.test, second.test, web.test, lame.servfail.test"
    config = {"inbound": {"domains": None}}
    main = {"relay_domains": relayed}
    host = lab.host("relay.test", receives=True, main=main, config=config, start=False)
    lab.new_address("web.test")
    lab.dns.set("front.test", "MX", f"10 {host.hostname}.", publish=False)
    lab.dns.set("lists.front.test", "A", host.address, publish=False)
    lab.dns.set("second.test", "MX", "10 web.test.", f"20 {host.hostname}.")
    inbound = host.config["inbound"]
    host.configure(inbound=None)
    keys = re.findall(r"(?m)^s1\._idmxkey\.(\S+)\. IN", host.cli("setup").stdout)
    assert keys == ["relay.test", "front.test", "lists.front.test"]
    host.configure(inbound=inbound)
    printed = host.cli("setup").stdout
    records = dict(re.findall(r"(?m)^_idmx\.(\S+)\. IN SVCB (\d)", printed))
    assert [records.get(name) for name in relayed.split(", ")[:4]] == ["1", "1", "2", None]
    said = host.cli("doctor", check=False).stdout
    assert "no SVCB record at _idmx.front.test" in said and "_idmx.web.test" not in said


def test_a_gateway_in_mynetworks_becomes_a_stranger(lab):
    gateway, other = lab.new_address("filter.test"), lab.new_address("far-filter.test")
    config = {"outbound": {"strangers": ["192.0.2.0/24"]}}
    host = lab.host("behind.test", sends=True, config=config, start=False)
    host.postconf(mynetworks=f"127.0.0.0/8 {gateway} {host.address}")
    lab.dns.set(host.domain, "MX", "10 filter.test.", "10 far-filter.test.", "20 mx.behind.test.")
    assert f"Adding {gateway} to outbound.strangers" in host.cli("setup").stdout
    written = host.config_file.read_text()
    assert tomllib.loads(written)["outbound"]["strangers"] == ["192.0.2.0/24", gateway]
    assert other not in written
    assert "nothing changed" in host.cli("setup").stdout
    assert host.config_file.read_text() == written
    assert "is in mynetworks" not in host.cli("doctor", check=False).stdout


@pytest.fixture(scope="module")
def running(lab):
    """Its port 587 has a table that fails, but only once Postfix is wired."""
    host = lab.host("running.test", sends=True, start=False)
    host.postconf(trap="${idmx_milter?check_client_access texthash:/none}")
    host.postconf("-M", "587/inet=587 inet n - y - - smtpd -o smtpd_client_restrictions=$trap")
    wrapped = "smtpd -o smtpd_tls_wrappermode=yes -o smtpd_client_restrictions=reject"
    host.postconf("-M", f"465/inet=465 inet n - y - - {wrapped}")
    host.postconf("-P", "587/inet/smtpd_tls_security_level=encrypt")
    host.start_postfix()
    return host


def test_a_wiring_that_costs_a_port_its_mail_is_undone(running):
    before = running.postconf("-n"), running.postconf("-M")
    done = running.cli("setup", check=False)
    assert done.returncode == 1
    assert "no longer took a stranger's mail at 587/inet" in done.stderr
    assert "451 4.3.5" in done.stderr and "The change is undone" in done.stderr
    assert (running.postconf("-n"), running.postconf("-M")) == before
    assert not (running.config_dir / "idmx-setup.json").exists()
    assert running.mail() == [] and running.queue_is_empty()


def test_a_port_that_failed_before_is_not_our_doing(running):
    running.postconf(trap="check_client_access texthash:/none")
    running.reload_postfix()
    assert "Postfix is wired and reloaded" in running.cli("setup").stdout
    running.wait_for_mail(running.send("bob@running.test", source=OUTSIDE))
    said = running.cli("doctor", check=False).stdout
    assert "587/inet takes no mail" in said and "465/inet" not in said
    assert "smtp/inet takes a stranger's session up to DATA" in said
