"""A Postfix instance with the product on it, wired by the product's own `setup`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import tomlkit

from tests.lab import memcache
from tests.lab.border import wait_for_border
from tests.lab.postfix import PostfixServer
from tests.lab.process import Daemon

COMMAND = (str(Path(sys.executable).with_name("postfix-idmx")),)


def merged(base, changes):
    """`base` with `changes` laid over it, table by table. None removes a key."""
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return result


class Host(PostfixServer):
    def __init__(self, lab, domain, address, catch_all=False, command=COMMAND):
        directory = lab.directory / domain
        directory.mkdir()
        self.idmx_host = f"idmx.{domain}"
        self.certificate = lab.ca.issue(directory / "tls", f"mx.{domain}", self.idmx_host)
        super().__init__(directory, domain, address, self.certificate, catch_all)
        self.lab = lab
        self.command = command
        self.state_dir = directory / "state"
        self.config_file = directory / "config.toml"
        self.config = {
            "state_dir": str(self.state_dir),
            "postfix": {"config_dir": str(self.config_dir)},
        }
        self.milter, self.policy, self.bridge = (
            Daemon(
                [*command, "--config", self.config_file, name],
                directory / f"{name}.output",
                umask=0o077,
                cwd="/",
            )
            for name in ("milter", "policy", "bridge")
        )

    def sending_config(self):
        key = self.directory / "keys" / f"{self.domain}.s1.pem"
        return {
            "signing": {self.domain: {"selector": "s1", "key": str(key)}},
            "outbound": {
                "allow_networks": self.lab.NETWORKS,
                "ca_file": str(self.lab.ca.certificate),
            },
            "testing": {
                "first_retry": "1s",
                "fallback_window": "1h",
                "route_settle": "0s",
                "wait_allowance": "1h",
                "longest_wait": "5s",
                "milter_grace": "1h",
            },
        }

    def receiving_config(self):
        return {
            "outbound": {"ca_file": str(self.lab.ca.certificate)},  # doctor calls the bridge
            "inbound": {
                "listen": f"{self.address}:443",
                "hostnames": [self.idmx_host],
                "domains": [self.domain],
                "certificate": str(self.certificate[0]),
                "private_key": str(self.certificate[1]),
            },
        }

    @property
    def daemons(self):
        """Those that the configuration calls for."""
        sending = [self.milter, self.policy] if self.config.get("signing") else []
        return sending + ([self.bridge] if "inbound" in self.config else [])

    def configure(self, **changes):
        """Changes config.toml, and reloads the daemons that run. Returns whether all took it."""
        self.config = merged(self.config, changes)
        self.config_file.write_text(tomlkit.dumps(self.config))
        return all([daemon.reload() for daemon in self.daemons if daemon.running])  # noqa: C419

    def cli(self, *arguments, check=True):
        command = [*self.command, "--config", self.config_file, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd="/")
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def cli_json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json", check=False).stdout)

    def publish_records(self, printed):
        """Pastes the DNS records that a command printed into the lab's zone."""
        for name, kind, value in re.findall(r"(?m)^\s*(\S+)\. +IN +(TXT|SVCB) +(.+)$", printed):
            self.lab.dns.set(name, kind, value, publish=False)
        self.lab.dns.publish()

    def routes(self):
        """The domains for which the policy daemon gives Postfix a route."""
        lanes = [lane.name for lane in (self.queue_dir / "idmx/to").iterdir()]
        with memcache.connect(self) as link:
            return {domain for domain in lanes if memcache.ask(link, domain.encode())}

    def wait_for_border(self):
        """After Postfix's files have changed: until the milter takes new mail for marked."""
        wait_for_border(self)

    def start(self, setup=True):
        self.publish_records(self.cli("setup").stdout if setup and self.daemons else "")
        self.start_postfix()
        for daemon in self.daemons:
            daemon.launch()
        for daemon in self.daemons:
            daemon.wait_until_ready()

    def stop(self):
        for daemon in (self.milter, self.policy, self.bridge):
            if daemon.running:
                daemon.kill()
        self.stop_postfix()
