"""`setup --receive` on a stock Debian, with certbot and under systemd."""

import re
import ssl

import pytest

from tests.deb.machine import ADDRESS
from tests.deb.steps import arrival, follow
from tests.lab import wait_for

pytestmark = pytest.mark.usefixtures("journal_after_a_failure")


def test_the_commands_that_it_prints_lead_to_a_receiver(machine, peer):
    follow(machine, "Install the package")
    refusal = machine.sh("postfix-idmx setup --receive", check=False, show=True)
    commands = re.findall(r"(?m)^  (\S.*)$", refusal)
    assert commands[0].startswith("certbot ")
    machine.sh("\n".join(["apt-get install certbot", *commands]))
    printed = machine.sh("postfix-idmx setup --receive", show=True)
    assert "Open TCP port 443 " in printed
    peer.publish_records(printed)
    peer.cli("discover", "example.org")
    assert arrival(peer, machine, "alice@example.org") == "IDMX"


def test_the_timer_follows_a_renewal_and_ends_with_the_bridge(machine):
    assert machine.sh("systemd-analyze verify --man=no idmx-certificate.timer") == ""
    assert machine.sh("systemctl is-active idmx-certificate.timer").strip() == "active"
    machine.sh("certbot renew --force-renewal --no-random-sleep-on-renew")
    new = machine.path("/etc/letsencrypt/live/mail.example.org/cert.pem").read_text()
    machine.sh("systemctl start idmx-certificate.service")
    wait_for(lambda: ssl.get_server_certificate((ADDRESS, 443)) == new, "the new certificate")
    machine.sh("systemctl stop postfix-idmx-bridge")
    assert machine.sh("systemctl is-active idmx-certificate.timer", check=False) == "inactive\n"
