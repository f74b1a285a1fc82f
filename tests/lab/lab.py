import contextlib
import ipaddress
import itertools
import os
import shutil
import tempfile
from pathlib import Path

from tests.lab import nameserver
from tests.lab.ca import Authority
from tests.lab.host import COMMAND, Host, merged
from tests.lab.namespace import add_address, bind, private_namespaces
from tests.lab.opendkim import start_opendkim
from tests.lab.receiver import Receiver

OUTSIDE = "203.0.113.99"  # a client that no host trusts


class Lab:
    """A small internet. Inside `with`, this thread sees no other network."""

    NETWORKS = ("198.51.100.0/24", "2001:db8::/32")  # on the lab's own loopback interface
    current = None
    host_class = Host

    def __enter__(self):
        with contextlib.ExitStack() as self._exit:
            self.on_exit(os.umask, os.umask(0o022))
            self.directory = Path(tempfile.mkdtemp(prefix="idmx-lab-", dir="/var/tmp"))
            self.directory.chmod(0o755)
            self.on_exit(shutil.rmtree, self.directory, ignore_errors=True)
            self._exit.enter_context(private_namespaces())
            # As systemd sets it. With a new network's 10, a master that has many warnings to log
            # at a reload waits for ever for the postlogd that it has not yet started.
            Path("/proc/sys/net/unix/max_dgram_qlen").write_text("512")
            self.hosts = []
            self._numbers = itertools.count(1)
            self._replace_system_files()
            add_address(OUTSIDE)
            self.ca = Authority(self.directory)
            self.dns = nameserver.Nameserver(self.directory / "dns")
            self.on_exit(self.dns.stop)
            self.dns.publish()
            self.on_exit(setattr, Lab, "current", Lab.current)
            Lab.current = self
            self._exit = self._exit.pop_all()
        return self

    def __exit__(self, *exception):
        self._exit.close()

    def on_exit(self, action, *arguments, **options):
        self._exit.callback(action, *arguments, **options)

    def _replace_system_files(self):
        etc = self.directory / "etc"
        shutil.copytree("/etc/postfix", etc / "postfix", symlinks=True)
        (etc / "resolv.conf").write_text(f"nameserver {nameserver.ADDRESS}\noptions timeout:1\n")
        (etc / "hosts").write_text("127.0.0.1 localhost\n::1 localhost\n")
        for name in ("postfix", "resolv.conf", "hosts"):
            bind(etc / name, f"/etc/{name}")
        self._name_instances()
        for name in ("/dev/log", "/run/systemd/resolve", "/run/nscd"):  # keep off the real host's
            if Path(name).exists():
                bind(tempfile.mkdtemp(dir=etc) if Path(name).is_dir() else "/dev/null", name)

    def _name_instances(self):
        main_cf = Path("/etc/postfix/main.cf")
        directories = " ".join(str(host.config_dir) for host in self.hosts)
        main_cf.unlink(missing_ok=True)
        main_cf.write_text(f"compatibility_level=3.6\nalternate_config_directories={directories}\n")
        os.utime(main_cf, (0, 0))

    def new_address(self, name=None, version=4):
        """A new address on the lab's network; with `name`, it resolves both ways."""
        address = ipaddress.ip_network(self.NETWORKS[version == 6])[next(self._numbers)]
        add_address(str(address))
        if name:
            self.dns.set(name, "AAAA" if version == 6 else "A", address, publish=False)
            self.dns.set(address.reverse_pointer, "PTR", f"{name}.", publish=False)
        return str(address)

    def host(
        self,
        domain,
        *,
        sends=False,
        receives=False,
        dkim=False,
        catch_all=False,
        main=None,
        config=None,
        command=COMMAND,
        start=True,
    ):
        """A mail server. `main` adds to main.cf and `config` to config.toml.

        With `catch_all` it takes mail for any address. With `start=False`, call `start`.
        """
        host = self.host_class(self, domain, self.new_address(f"mx.{domain}"), catch_all, command)
        self._add(host)
        if dkim:
            milter = start_opendkim(self, host.directory, domain, host.address)
            host.postconf(smtpd_milters=milter, non_smtpd_milters=milter)
        if main:
            host.postconf(**main)
        roles = merged(
            host.sending_config() if sends else {}, host.receiving_config() if receives else {}
        )
        host.configure(**merged(roles, config or {}))
        if start:
            host.start()
        return host

    def _add(self, host):
        self.hosts.append(host)
        self.on_exit(host.stop)
        self._name_instances()
        self.dns.set(host.domain, "MX", f"10 {host.hostname}.", publish=False)
        self.dns.set(host.idmx_host, "A", host.address, publish=False)

    def receiver(self, domain, *answers, mx=None, advertise=True, publish=True, **options):
        """A scriptable IDMX receiver. `mx` is the host that takes the domain's SMTP mail."""
        name = options.pop("name", f"idmx.{domain}")
        address = options.pop("address", None) or self.new_address(name, options.pop("version", 4))
        certificate = options.pop("certificate", None) or self.ca.issue(self.directory / name, name)
        receiver = Receiver(domain, name, address, certificate, answers, **options)
        self.on_exit(receiver.close)
        if mx:
            self.dns.set(domain, "MX", f"10 {mx.hostname}.", publish=False)
        if advertise:
            self.dns.set(
                f"_idmx.{domain}", "SVCB", f"1 {name}. port={receiver.port}", publish=False
            )
        if publish:
            self.dns.publish()
        return receiver

    def logs(self, lines=25):
        """The end of each host's logs, for a failed test."""
        for host in self.hosts:
            yield f"{host.domain} maillog", "\n".join(host.log().splitlines()[-lines:])
            for daemon in host.daemons:
                if "Traceback" in daemon.output():
                    yield f"{host.domain} {daemon.command[-1]}", daemon.output()[-4000:]
