"""Two hosts follow docs/partners.md, under the package's accounts."""

import re
import shlex
import smtplib
import tomllib
from pathlib import Path

import pytest

from tests.lab.stacks.lab import StackLab

PAGE = (Path(__file__).parents[3] / "docs/partners.md").read_text()
BLOCKLISTED = {"smtpd_client_restrictions": "permit_mynetworks, reject_rbl_client list.test"}


def follow(host, other, step):
    """Returns what the step's commands printed."""
    text = PAGE.split(f"\n## {step}. ")[1].split("\n## ")[0]
    text = text.replace("example.org", host.domain).replace("partner.example", other.domain)
    printed = ""
    for language, block in re.findall(r"(?s)```(\w+)\n(.*?)```", text):
        if language == "toml":
            host.config = tomllib.loads(host.config_file.read_text())
            host.configure(**tomllib.loads(block))
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            assert program == "postfix-idmx"
            printed += host.cli(*arguments).stdout
            if arguments[0] == "setup":
                host.config = tomllib.loads(host.config_file.read_text())
                for daemon in host.daemons:
                    daemon.stop()
                    daemon.start()
    return printed


def test_the_page_leads_to_a_required_and_trusted_channel():
    with StackLab() as lab:
        needs = {"outbound": {"ca_file": str(lab.ca.certificate), "allow_networks": lab.NETWORKS}}
        a, b = (lab.host(name, config=needs, main=BLOCKLISTED) for name in ("a.test", "b.test"))
        for host in (a, b):
            listing = ".".join([*reversed(host.address.split(".")), "list.test"])
            lab.dns.set(listing, "A", "127.0.0.2")
        with pytest.raises(smtplib.SMTPRecipientsRefused, match="blocked using list"):
            b.send("bob@b.test", sender="alice@a.test", source=a.address)
        pairs = (a, b), (b, a)
        for host, other in pairs:
            host.publish_records(follow(host, other, 1))
        for host, other in pairs:
            assert f"{other.domain}: IDMX" in follow(host, other, 2)
        for host, other in pairs:
            assert "reject_rbl_client" in follow(host, other, 3)
        for host, other in pairs:
            known_as = re.search(r"the receiver knows it as (\w+)", follow(host, other, 4))[1]
            assert [mail.by_idmx for mail in other.wait_for_mail("IDMX test")] == [True]
            assert f"bob@{other.domain}" in other.cli("trace", known_as).stdout

        for daemon in a.daemons:
            daemon.kill()
        a.send("carol@b.test")
        a.wait_for_deferral("carol@b.test", "[idmx/to/b.test]")
