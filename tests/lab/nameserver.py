"""nsd, authoritative for the root, and so for every name in the lab."""

import contextlib
import os
import signal

import dns.exception
import dns.message
import dns.query

from tests.lab.namespace import run
from tests.lab.process import Process, children_of, command_line

ADDRESS = "127.0.0.53"
BROKEN_ZONE = "servfail.test"  # every name in it gets SERVFAIL
# A zone of its own, since postscreen takes the root's SOA in a negative answer for malformed.
BLOCKLIST = "blocklist.test"


class Nameserver:
    def __init__(self, directory):
        directory.mkdir()
        self._directory = directory
        self._records = {}
        self._serial = 0
        self.negative_ttl = 1
        self._configuration = f"""
server:
    ip-address: {ADDRESS}
    username: ""
    chroot: ""
    database: ""
    pidfile: ""
    zonesdir: {directory}
    zonelistfile: {directory}/zone.list
    xfrdfile: ""
    xfrdir: {directory}
    xfrd-reload-timeout: 0
    zonefiles-check: yes
    rrl-ratelimit: 0
    rrl-size: 1
    xfrd-tcp-max: 1
    xfrd-tcp-pipeline: 1
remote-control:
    control-enable: no
zone:
    name: .
    zonefile: root.zone
zone:
    name: {BLOCKLIST}
    zonefile: blocklist.zone
"""
        self._write_configuration([])
        self.process = Process(["nsd", "-d", "-c", directory / "nsd.conf"], directory / "output")

    def _write_configuration(self, broken):
        zones = "".join(f"zone:\n    name: {name}\n" for name in (BROKEN_ZONE, *broken))
        (self._directory / "nsd.conf").write_text(self._configuration + zones)

    def fail_for(self, *names):
        """From now on these names, and no others but BROKEN_ZONE, get SERVFAIL."""
        self.stop()
        self._write_configuration(names)
        self.publish()

    def set(self, name, record_type, *values, ttl=300, publish=True):
        """Replaces a record set; with no values, removes it."""
        self._records[name.rstrip("."), record_type] = (ttl, values)
        if publish:
            self.publish()

    def publish(self):
        """Returns once the records are being served. Starts nsd if it is stopped."""
        self._serial += 1
        records = {".": [], f"{BLOCKLIST}.": []}
        for (name, record_type), (ttl, values) in self._records.items():
            zone = f"{BLOCKLIST}." if name.endswith(f".{BLOCKLIST}") else "."
            records[zone] += [f"{name}. {ttl} {record_type} {value}" for value in values]
        for (zone, lines), file in zip(records.items(), ("root", "blocklist"), strict=True):
            start = f"{zone} 300 SOA ns. lab. {self._serial} 1 1 1 {self.negative_ttl}"
            text = "\n".join([start, f"{zone} 300 NS ns.", *lines, ""])
            (self._directory / f"{file}.zone").write_text(text)
        run("nsd-checkzone", ".", self._directory / "root.zone")
        old = self._servers()  # for a moment they answer beside the new ones
        if self.process.running:
            self.process.signal(signal.SIGHUP)
        else:
            self.process.launch()
        self.process.wait_until(
            lambda: not any(map(command_line, old)) and self._served() == self._serial
        )

    def _servers(self):
        mains = children_of(self.process.pid) if self.process.running else ()
        return [server for main in mains for server in children_of(main)]

    @contextlib.contextmanager
    def frozen(self):
        """Questions wait for their answers meanwhile."""
        servers = self._servers()
        for pid in servers:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in servers:
                os.kill(pid, signal.SIGCONT)

    def stop(self):
        self.process.stop()

    def _served(self):
        try:
            answer = dns.query.udp(dns.message.make_query(".", "SOA"), ADDRESS, timeout=0.1).answer
        except (OSError, dns.exception.DNSException):
            return None
        return answer[0][0].serial if answer else None
