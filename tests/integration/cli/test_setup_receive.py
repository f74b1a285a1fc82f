"""`setup --receive`, under the package's accounts."""

import contextlib
import socket
import ssl
import subprocess
import tomllib

import pytest

from idmx_milter.admin.accounts import BRIDGE, SENDER
from tests.lab import Lab, wait_for
from tests.lab.ca import Authority
from tests.lab.client import Connection, Sender
from tests.lab.stacks.package import PackagedHost, install_package


@pytest.fixture(scope="module")
def lab():
    with Lab() as lab:
        lab.command = install_package(lab)
        lab.host_class = PackagedHost
        yield lab


def new_host(lab, domain):
    """Its configuration says only where things are, and which authority is trusted."""
    host = lab.host(domain, config={"outbound": {"ca_file": str(lab.ca.certificate)}}, start=False)
    host.certificate[1].chmod(0o600)
    return host


def served(lab, host):
    context = ssl.create_default_context(cafile=lab.ca.certificate)
    with (
        socket.create_connection((host.address, 8443)) as link,
        context.wrap_socket(link, server_hostname=host.hostname) as tls,
    ):
        return tls.getpeercert(binary_form=True)


def may_read(account, path):
    command = ["setpriv", f"--reuid={account}", f"--regid={account}", "--init-groups"]
    return subprocess.run([*command, "test", "-r", path]).returncode == 0


def test_it_takes_port_443_unless_another_program_has_it():
    """First, before the module's lab has the accounts: the bridge then runs as root."""
    with Lab() as lab:
        config = {"outbound": {"ca_file": str(lab.ca.certificate)}}
        host = lab.host("ports.test", config=config, start=False)
        assert "receive at mx.ports.test," in host.cli("setup", "--receive", "--dry-run").stdout
        with socket.create_server((host.address, 443)):
            assert "mx.ports.test:8443" in host.cli("setup", "--receive", "--dry-run").stdout
            with socket.create_server((host.address, 8443)):
                done = host.cli("setup", "--receive", check=False)
        assert "another program listens on port 443 and on 8443" in done.stderr


@pytest.fixture(scope="module")
def host(lab):
    host = new_host(lab, "b.test")
    host.printed = host.cli("setup", "--receive").stdout
    host.config = tomllib.loads(host.config_file.read_text())
    host.publish_records(host.printed)
    host.start(setup=False)
    return host


def test_one_command_sets_up_a_receiver(lab, host):
    assert "\n_idmx.b.test. IN SVCB 1 mx.b.test. port=8443\n" in host.printed
    assert "_idmx.mx.b.test" not in host.printed and "domains" not in host.config["inbound"]
    assert "Open TCP port 8443" in host.printed
    assert "setup --follow-certificate" in host.printed
    [mail] = host.wait_for_mail(lab.host("a.test", sends=True).send("bob@b.test"))
    assert mail.by_idmx
    assert host.cli_json("doctor")["ok"]
    before = host.config_file.read_text()
    assert "nothing changed" in host.cli("setup", "--receive").stdout
    assert host.config_file.read_text() == before


@pytest.mark.parametrize("refusal", ["defer_unauth_destination", "reject_unauth_destination"])
def test_without_a_list_of_domains_postfix_decides(lab, refusal):
    main = {"smtpd_relay_restrictions": refusal, "relay_domains": "backup.test"}
    config = {"inbound": {"domains": None}}
    host = lab.host(f"{refusal[:5]}.test", receives=True, main=main, config=config)
    sender = Sender(lab, f"from-{host.domain}")
    with Connection(lab, host) as link:
        ours, relayed, foreign = (
            link.send(sender.post(host, [f"bob@{domain}", f"nobody@{domain}"]))
            for domain in (host.domain, "backup.test", "far.test")
        )
    assert ours.results == ["accepted", "rejected recipient_not_found"]
    assert relayed.results == ["accepted", "accepted"]
    assert foreign.refusal == (403, "domain_not_served")
    assert foreign.json["type"].endswith("/policy_rejected")


def test_a_queue_that_the_milter_may_not_list_is_no_error(host):
    host.postconf(authorized_mailq_users="nagios")
    assert "authorized_mailq_users lacks postfix-idmx. IDMX works" in host.cli("doctor").stdout


def test_the_bridge_gets_that_pair_and_no_more(host):
    copy = host.config["inbound"]["private_key"]
    assert may_read(BRIDGE, copy) and not may_read(SENDER, copy)
    assert not may_read(BRIDGE, host.certificate[1])


def test_a_renewal_is_followed_but_a_bad_one_is_not(lab, host):
    old = served(lab, host)
    (host.directory / "other").mkdir()
    Authority(host.directory / "other").issue(host.directory / "tls", host.hostname)
    refused = host.cli("setup", "--copy-certificate", check=False)
    assert refused.returncode == 1 and "no certificate that senders would trust" in refused.stderr
    assert served(lab, host) == old

    lab.ca.issue(host.directory / "tls", host.hostname)
    assert "Postfix has another certificate" in host.cli("doctor", check=False).stdout
    command = [*host.command, "--config", host.config_file, "setup", "--follow-certificate"]
    with subprocess.Popen(command) as follower, contextlib.ExitStack() as stack:
        stack.callback(follower.terminate)
        wait_for(lambda: served(lab, host) != old, "the new certificate")
    assert served(lab, host) == ssl.PEM_cert_to_DER_cert(host.certificate[0].read_text())


def test_without_a_trusted_certificate_it_says_how_to_get_one(lab):
    host = new_host(lab, "snakeoil.test")
    host.configure(outbound=None)
    before = host.config_file.read_text(), host.postconf("-n")
    done = host.cli("setup", "--receive", check=False)
    assert done.returncode == 1
    assert "is self-signed" in done.stderr
    assert "certbot certonly --standalone -d mx.snakeoil.test\n" in done.stderr
    assert (host.config_file.read_text(), host.postconf("-n")) == before


def test_of_several_chains_it_takes_only_the_one_that_is_trusted(lab):
    host = new_host(lab, "chains.test")
    (host.directory / "other").mkdir()
    private = Authority(host.directory / "other").issue(host.directory / "private", host.hostname)
    public = lab.ca.issue(host.directory / "public", "mail.chains.test")
    files = [*reversed(private), *reversed(public)]
    host.postconf(smtpd_tls_chain_files=", ".join(map(str, files)))
    assert "receive at mail.chains.test:8443" in host.cli("setup", "--receive").stdout
    copy = (host.directory / "tls/postfix.pem").read_text()
    assert copy == public[0].read_text() + public[1].read_text()
