"""What an operator does on the machine, by the commands of docs/install.md."""

import re

from tests.deb.machine import CHECKOUT
from tests.lab import wait_for

DAEMONS = ("milter", "policy", "bridge")
CONFIG = "/etc/postfix-idmx/config.toml"


def follow(machine, heading, checkout=CHECKOUT):
    """Runs the commands of one section of the install page."""
    page = (checkout / "docs" / "install.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    blocks = re.findall(r"(?s)```sh\n(.*?)```", section)
    assert blocks
    return "".join(machine.sh(block, show=True) for block in blocks)


def allow_the_lab(machine, peer):
    """The one step that the install page lacks: the lab's addresses are not public."""
    allowed = f'allow_networks = ["{peer.lab.NETWORKS[0]}"]'
    machine.sh(f"sed -i 's|^#allow_networks.*|{allowed}|' {CONFIG}")
    machine.sh("systemctl reload postfix-idmx-milter")


def send_and_receive(machine, peer, checkout=CHECKOUT):
    """Installs the package that the machine has been given, and sets up both directions."""
    follow(machine, "Install the package", checkout)
    peer.publish_records(follow(machine, "Send", checkout))
    allow_the_lab(machine, peer)
    follow(machine, "Publish the key", checkout)
    peer.publish_records(follow(machine, "Receive", checkout))
    peer.cli("discover", "example.org")
    assert both_ways(machine, peer) == {"IDMX"}


def arrival(sender, receiver, to, **options):
    [mail] = receiver.wait_for_mail(sender.send(to, **options))
    return "IDMX" if mail.by_idmx else "SMTP"


def both_ways(machine, peer):
    return {arrival(machine, peer, "bob@b.test"), arrival(peer, machine, "alice@example.org")}


def wait_for_idmx(machine, peer):
    """Every try must arrive. Postfix reuses the route of the last address, hence two of them."""

    def ways():
        return both_ways(machine, peer) | {arrival(machine, peer, "archive@b.test")}

    for daemon in DAEMONS:
        wait_for(lambda name=daemon: machine.unit(name, "ActiveState") == "active", daemon)
    wait_for(lambda: ways() == {"IDMX"}, "mail to go by IDMX", 90)
