"""A mail server in a real container, linked to the lab's network."""

import json
import re
import shutil
import subprocess

from tests.lab import Mail, compose, new_tag, wait_for
from tests.lab.namespace import add_address, run

ADDRESS, GATEWAY = "198.51.100.200", "198.51.100.201"
STOCK, LAYERED = "localhost/stock", "localhost/layered"
VOLUMES = {
    "config": "/etc/postfix-idmx",
    "state": "/var/lib/postfix-idmx",
    "queue": "/var/spool/postfix",
    "mail": "/var/mail",
    "tls": "/tls",
}


def new_network(lab):
    """Returns the path of a namespace in which ADDRESS is mail.example.org."""
    namespace = lab.directory / "network"
    namespace.touch()
    run("unshare", f"--net={namespace}", "true")
    run("ip", "link", "add", "container", "type", "veth", "peer", "eth0", "netns", namespace)
    add_address(GATEWAY)
    inside = ["nsenter", f"--net={namespace}"]
    for prefix, link, near, far in (
        ([], "container", GATEWAY, ADDRESS),
        (inside, "eth0", ADDRESS, GATEWAY),
    ):
        run(*prefix, "ip", "address", "add", near, "peer", far, "dev", link)
        run(*prefix, "ip", "link", "set", link, "up")
    run(*inside, "ip", "link", "set", "lo", "up")
    run(*inside, "ip", "route", "add", lab.NETWORKS[0], "via", GATEWAY)
    lab.dns.stop()
    nsd_conf = lab.directory / "dns" / "nsd.conf"
    nsd_conf.write_text(f"{nsd_conf.read_text()}server:\n    ip-address: {GATEWAY}\n")
    lab.dns.set("mail.example.org", "A", ADDRESS)
    lab.dns.set("example.org", "MX", "10 mail.example.org.")
    return namespace


class Container:
    """One server: its volumes outlive each container that runs it."""

    def __init__(self, lab):
        self._name, self._network = lab.directory.name, new_network(lab)
        self.volumes = {name: lab.directory / name for name in VOLUMES}
        for directory in self.volumes.values():
            directory.mkdir()
        shutil.chown(self.volumes["mail"], group="mail")
        self.volumes["mail"].chmod(0o2775)
        lab.ca.issue(self.volumes["tls"] / "mail", "mail.example.org")
        self._roots = lab.ca.certificate
        lab.on_exit(self._remove)

    def replace(self, image, *command, without=()):
        self._remove()
        mounts = [f"{self.volumes[name]}:{VOLUMES[name]}" for name in VOLUMES.keys() - set(without)]
        mounts.append(f"{self._roots}:/etc/ssl/certs/ca-certificates.crt:ro")
        run(
            *("podman", "run", "--detach", "--name", self._name, "--pull=never"),
            *(f"--network=ns:{self._network}", f"--dns={GATEWAY}", "--hostname=mail.example.org"),
            *(f"--volume={mount}" for mount in mounts),
            image,
            *command,
        )
        self.wait_for_starts(1)

    def restart(self):
        starts = self.starts()
        run("podman", "restart", "--time=0", self._name)
        self.wait_for_starts(starts + 1)

    def _remove(self):
        run("podman", "rm", "--force", "--ignore", "--time=0", self._name)

    def starts(self):
        return self.log().count("daemon started -- version")

    def wait_for_starts(self, count):
        wait_for(lambda: self.starts() >= count, "Postfix to start", timeout=90)

    def log(self):
        return self._podman("logs", self._name).stdout

    def sh(self, script, status=0, stdin=None):
        done = self._podman("exec", "--interactive", self._name, "sh", "-ec", script, stdin=stdin)
        assert done.returncode == status and "Traceback" not in done.stdout, done.stdout
        return done.stdout

    def _podman(self, *arguments, stdin=None):
        return subprocess.run(
            ["podman", *arguments],
            input=stdin or "",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=180,
        )

    def daemons(self):
        """The name of each of our daemons that runs, by its process ID."""
        listing = self.sh("grep -aH '' /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' '")
        return dict(re.findall(r"/proc/(\d+)/.*/postfix-idmx (milter|policy|bridge) ", listing))

    def send(self, to):
        tag = new_tag()
        message = compose("alice@example.org", tag).decode()
        self.sh(f"sendmail -f alice@example.org {to}", stdin=message)
        return tag

    def wait_for_mail(self, tag):
        def found():
            mailbox = self.volumes["mail"] / "alice"
            content = mailbox.read_bytes() if mailbox.exists() else b""
            return [
                Mail(raw) for raw in re.split(rb"(?m)^From .*\n", content) if tag.encode() in raw
            ]

        return wait_for(found, f"{tag} in alice's mailbox")

    def wait_for_deferral(self, recipient, words=""):
        def deferred():
            return any(
                to["address"] == recipient and words in to.get("delay_reason", "")
                for entry in map(json.loads, self.sh("postqueue -j").splitlines())
                for to in entry["recipients"]
                if entry["queue_name"] == "deferred"
            )

        wait_for(deferred, f"{recipient} to be deferred with '{words}'")
