"""A copy of the clean Debian root, booted under systemd and linked to the lab's network."""

import contextlib
import json
import os
import re
import shutil
import signal
import smtplib
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.lab import Mail, compose, new_tag, wait_for
from tests.lab.namespace import join_network, run
from tests.lab.process import Process

CHECKOUT = Path(__file__).parents[2]
SETTINGS = "postconf -n; postconf -M"
ADDRESS, GATEWAY = "198.51.100.200", "198.51.100.201"
_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", "DEBIAN_FRONTEND": "noninteractive"}
_APT = """\
APT::Get::Assume-Yes "true";
Dpkg::Use-Pty "0";
Dpkg::Options { "--force-confold"; "--force-unsafe-io"; };
"""


def built_package():
    """The one that `make deb` built on this release."""
    [package] = CHECKOUT.glob("build/deb/postfix-idmx_*.deb")
    return package


class Machine:
    def __init__(self, lab):
        self.root = lab.directory / "root"
        run("cp", "-a", "--reflink=auto", os.environ["DEB_ROOT"], self.root)
        self.queue_dir = self.path("/var/spool/postfix")
        self.write("/etc/hostname", "mail.example.org\n")
        self.write("/etc/hosts", f"127.0.0.1 localhost\n{ADDRESS} mail.example.org\n")
        self.write("/etc/resolv.conf", f"nameserver {GATEWAY}\n")
        self.write("/etc/apt/apt.conf.d/yes", _APT)
        for timer in ("apt-daily", "apt-daily-upgrade", "certbot"):
            self.path(f"/etc/systemd/system/{timer}.timer").symlink_to("/dev/null")
        cgroup = _new_cgroup()
        lab.on_exit(run, "find", cgroup, "-depth", "-type", "d", "-delete")
        boot = [Path(__file__).with_name("boot"), self.root, cgroup / "machine"]
        self._cgroup = cgroup / "machine"
        self._boot = Process(boot, lab.directory / "boot.output")
        lab.on_exit(self._pull_the_plug)

    def boot(self):
        self._cgroup.mkdir()
        self._boot.launch()
        children = Path(f"/proc/{self._boot.pid}/task/{self._boot.pid}/children")
        self._boot.wait_until(lambda: children.read_text())
        self._init = int(children.read_text())
        run("ip", "link", "add", "machine", "type", "veth", "peer", "eth0", "netns", self._init)
        for prefix, link, near, far in (
            ([], "machine", GATEWAY, ADDRESS),
            (["nsenter", "-n", "-t", self._init], "eth0", ADDRESS, GATEWAY),
        ):
            run(*prefix, "ip", "address", "add", near, "peer", far, "dev", link)
            run(*prefix, "ip", "link", "set", link, "up")
        run(*prefix, "ip", "route", "add", "198.51.100.0/24", "via", GATEWAY)
        self._boot.wait_until(lambda: Path(f"/proc/{self._init}/comm").read_text() == "systemd\n")
        self._boot.wait_until(Path(f"/proc/{self._init}/root/run/systemd/private").exists)
        state = self.sh("systemctl is-system-running --wait", check=False)
        assert state.strip() == "running", self.sh("systemctl --failed; journalctl -b -p 4")

    def reboot(self):
        run("ip", "link", "delete", "machine")
        self.sh("systemctl poweroff", check=False)
        self._boot.popen.wait(timeout=120)
        run("find", self._cgroup, "-depth", "-type", "d", "-delete")
        self.boot()

    def _pull_the_plug(self):
        if self._boot.running:
            os.kill(self._init, signal.SIGKILL)
            self._boot.popen.wait()

    def path(self, name):
        return self.root / name.lstrip("/")

    def write(self, name, text):
        self.path(name).unlink(missing_ok=True)
        self.path(name).write_text(text)

    def give(self, package):
        """Leaves this package, and no other, where commands run."""
        for other in self.path("/srv").glob("*.deb"):
            other.unlink()
        shutil.copy(package, self.path("/srv"))

    def download(self, *arguments):
        """Fills apt's cache. The mirror is reached from outside the lab, where process 1 is."""
        script = Path(__file__).with_name("download")
        run("nsenter", "--net", "--mount", "--target", 1, script, self.root, *arguments)

    def sh(self, script, check=True, stdin=b"", show=False):
        """Runs shell commands as root, in /srv, and returns all that they printed."""
        done = subprocess.run(
            ["nsenter", "--all", "-t", str(self._init), "sh", "-ec", f"cd /srv; {script}"],
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_ENVIRONMENT,
            timeout=1200,
        )
        output = done.stdout.decode(errors="replace")
        if show:
            print(f"\n# {script}\n{output}")
        assert done.returncode == 0 or not check, f"{script}\n{output}"
        assert "Traceback" not in output, output
        return output

    @contextlib.contextmanager
    def systemctl_without(self, verb, status):
        """Puts a systemctl in front of the real one, which only exits for this verb."""
        self.write(
            "/usr/sbin/systemctl",
            f'#!/bin/sh\ncase " $* " in *" {verb} "*) echo "No {verb}" >&2; exit {status}; esac\n'
            'exec /usr/bin/systemctl "$@"\n',
        )
        self.path("/usr/sbin/systemctl").chmod(0o755)
        yield
        self.path("/usr/sbin/systemctl").unlink()

    def unit(self, daemon, name):
        return self.sh(f"systemctl show --value -p {name} postfix-idmx-{daemon}").strip()

    def log(self):
        return self.sh("journalctl --facility=mail")

    def refusals(self):
        """Of the tests' mail. `doctor` provokes some of its own."""
        return re.findall(r".*reject:.*from=<(?:alice|bob)@.*", self.log())

    def send(self, to, by="submit"):
        tag = new_tag()
        message = compose("alice@example.org", tag)
        if by == "submit":
            with ThreadPoolExecutor(initializer=join_network, initargs=[self._init]) as inside:
                inside.submit(_submit, to, message).result()
        elif by == "stranger":
            _submit(to, compose("bob@b.test", tag), ADDRESS, "bob@b.test")
        else:
            self.sh(f"sendmail -f alice@example.org {to}", stdin=message)
        return tag

    def mail(self, tag):
        mailbox = self.path("/var/mail/alice")
        messages = re.split(rb"(?m)^From .*\n", mailbox.read_bytes()) if mailbox.exists() else []
        return [Mail(raw) for raw in messages if tag.encode() in raw]

    def wait_for_mail(self, tag):
        return wait_for(lambda: self.mail(tag), f"{tag} in alice's mailbox")

    def queue(self):
        return [json.loads(line) for line in self.sh("postqueue -j").splitlines()]

    def wait_for_deferral(self, recipient):
        def deferred():
            entries = [entry for entry in self.queue() if entry["queue_name"] == "deferred"]
            return any(to["address"] == recipient for e in entries for to in e["recipients"])

        wait_for(deferred, f"{recipient} to be deferred")

    def drain(self):
        wait_for(lambda: not self.queue(), "the machine's queue to empty", timeout=60)


def _submit(to, message, server="127.0.0.1", sender="alice@example.org"):
    with contextlib.closing(smtplib.SMTP(server, 25, "localhost", 120)) as client:
        client.sendmail(sender, to, message)


def _new_cgroup():
    """Below the one that the tests run in, so that its limits still hold."""
    mount = run("findmnt", "--noheadings", "--first-only", "-t", "cgroup2", "-o", "TARGET").strip()
    [own] = re.findall(r"(?m)^0::(.*)$", Path("/proc/self/cgroup").read_text())
    return Path(tempfile.mkdtemp(prefix="postfix-idmx-", dir=mount + own))
