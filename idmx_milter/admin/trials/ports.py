"""A stranger's SMTP session up to DATA, on each of Postfix's ports. No message is sent."""

import contextlib
import enum
import ipaddress
import socket
import ssl
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from idmx_milter.admin.wiring import editor
from idmx_milter.admin.wiring.edits import Files
from idmx_milter.inbound.inject.clients import STAND_IN, Client
from idmx_milter.net.addresses import source_towards
from idmx_milter.postfix.settings.instance import Postfix, Reload
from idmx_milter.postfix.settings.networks import Networks
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.syntax import Service, seconds
from idmx_milter.postfix.settings.values import Settings, port_of
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.errors import OperatorError

_TIMEOUT = 20  # postscreen greets after 6 s, and smtpd once it has the client's name
_UNUSUAL_LOOPBACK = "127.254.0.1"


class Outcome(enum.IntEnum):
    """From worst to best."""

    CLOSED = enum.auto()  # or it cannot be tried
    BROKEN = enum.auto()  # by a fault of the server, whoever the client is
    REFUSED = enum.auto()  # by a rule
    POSTMASTER_ONLY = enum.auto()  # for <postmaster>, Postfix skips the rules before DATA
    TAKEN = enum.auto()


@dataclass(frozen=True)
class PortTrial:
    outcome: Outcome
    said: str = ""  # the first answer that was no success
    as_stranger: bool = True  # unless mynetworks has every address of this host


def try_ports(snapshot: PostfixSnapshot) -> dict[str, PortTrial]:
    """By the names in master.cf."""
    listeners = {
        service: port
        for service in snapshot.settings.services
        if service.command in ("smtpd", "postscreen") and (port := port_of(service))
    }
    with ThreadPoolExecutor(len(listeners) or 1) as threads:
        trials = threads.map(lambda each: _try_port(each, listeners[each], snapshot), listeners)
        return {listener.name: trial for listener, trial in zip(listeners, trials, strict=True)}


def apply_and_prove(postfix: Postfix, plan: editor.Plan, wanted: Files) -> Reload:
    """Applies a wiring, and takes it back if a port then treats a stranger worse than before."""
    before = try_ports(PostfixSnapshot(postfix)) if postfix.is_running() else {}
    had_record = (postfix.config_dir / editor.RECORD_FILE).exists()
    old_record = editor.read_record(postfix) if had_record else None
    outcome = editor.apply(postfix, plan.current, wanted, plan.record)
    if outcome is not Reload.DONE or not before:
        return outcome
    time.sleep(1)  # for idle servers to end; new ones wait longer, until main.cf has settled
    for name, trial in try_ports(PostfixSnapshot(postfix)).items():
        if name in before and trial.outcome < before[name].outcome:
            editor.apply(postfix, wanted, plan.current, old_record)
            raise OperatorError(
                f"once wired, Postfix no longer took a stranger's mail at {name}/inet:"
                f" {trial.said}\nThe change is undone: main.cf and master.cf are as they were."
                " The mail log has the cause."
            )
    return outcome


def _try_port(listener: Service, port: int, snapshot: PostfixSnapshot) -> PortTrial:
    seen = snapshot.settings.seen_by(listener)
    wait = seen["postscreen_greet_wait"]
    if listener.command == "postscreen" and seconds(wait, "s") > _TIMEOUT / 2:
        return PortTrial(Outcome.CLOSED, f"postscreen_greet_wait is {wait}, too long to wait for")
    proxied = bool(seen[f"{listener.command}_upstream_proxy_protocol"])
    trusts = Networks(seen.items("mynetworks"), snapshot.lookup).trusts
    ways = sorted(_ways_to(listener, seen), key=lambda way: trusts(way[0]))
    failure = "it has no address"
    for source, address in ways:
        try:
            link = socket.create_connection((address, port), 3, (source, 0))
        except OSError as error:
            failure = str(error.strerror or error)
            continue
        with contextlib.closing(_Session(link)) as session:
            outcome = session.run(seen, proxied)
        return PortTrial(outcome, session.refusal, proxied or not trusts(source))
    return PortTrial(Outcome.CLOSED, failure)


def _ways_to(listener: Service, seen: Settings) -> Iterator[tuple[str, str]]:
    """Pairs of an address of this host to come from, and one that the listener has."""
    host = listener.name.rpartition(":")[0]
    loopback = ["127.0.0.1", "::1"]
    outward = list(filter(None, map(source_towards, (STAND_IN, "2001:db8::1"))))
    for name in [host] if host else seen.items("inet_interfaces"):
        if (name := name.strip("[]").lower()) in ("all", "0.0.0.0", "::"):
            addresses = outward + loopback
        else:
            addresses = loopback if name == "loopback-only" else _resolved(name)
        for address in addresses:
            others = [] if ":" in address else [_UNUSUAL_LOOPBACK]
            if ipaddress.ip_address(address).is_loopback:
                others += [other for other in outward if (":" in other) == (":" in address)]
            yield from ((source, address) for source in (address, *others))


def _resolved(name: str) -> list[str]:
    try:
        return [str(found[4][0]) for found in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


class _Refused(Exception):
    pass


class _Session:
    def __init__(self, link: socket.socket) -> None:
        self.refusal = ""
        self._broken = False
        self._deadline = time.monotonic() + _TIMEOUT
        self._link, self._lines = link, link.makefile("rb")

    def run(self, seen: Settings, proxied: bool) -> Outcome:
        try:
            if proxied:
                self._link.sendall(Client(STAND_IN, helo="").proxy_line)
            outcome = self._up_to_data(seen)
        except _Refused:
            outcome = Outcome.REFUSED
        except OSError as error:
            if not self.refusal:  # or it has hung up on a client that it refused
                self.refusal, self._broken = f"no answer ({error.strerror or error})", True
            outcome = Outcome.REFUSED
        return Outcome.BROKEN if self._broken else outcome

    def close(self) -> None:
        """After DATA, this makes Postfix drop the transaction."""
        self._lines.close()
        self._link.close()

    def _up_to_data(self, seen: Settings) -> Outcome:
        hello = f"EHLO {seen['myhostname']}"
        if seen.enabled("smtpd_tls_wrappermode"):
            self._start_tls()
        self._require("")
        self._require(hello)
        level = seen["smtpd_tls_security_level"].lower()
        if level == "encrypt" and not seen.enabled("smtpd_tls_wrappermode"):
            self._require("STARTTLS")
            self._start_tls()
            self._require(hello)
        self._require("MAIL FROM:<>")  # the one sender that Postfix never verifies by a probe
        if usual := self._accepts(postmaster := f"RCPT TO:<postmaster@{seen.origin}>"):
            self._try_ordinary_recipient(seen)
            for command in ("RSET", "MAIL FROM:<>", postmaster):
                self._require(command)
        else:
            self._require("RCPT TO:<postmaster>")
        self._require("DATA")
        return Outcome.TAKEN if usual else Outcome.POSTMASTER_ONLY

    def _try_ordinary_recipient(self, seen: Settings) -> None:
        """postmaster is often spared a policy service. This one may be unknown; faults count."""
        self._deadline += _TIMEOUT / 2  # Postfix may verify the address
        self._accepts(f"RCPT TO:<postfix-idmx-trial@{seen.origin}>")
        if not self._broken:
            self.refusal = ""

    def _start_tls(self) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        self._lines.close()
        self._link.settimeout(_TIMEOUT)
        self._link = context.wrap_socket(self._link)
        self._lines = self._link.makefile("rb")

    def _require(self, command: str) -> None:
        if not self._accepts(command):
            raise _Refused

    def _accepts(self, command: str) -> bool:
        if command:
            self._link.sendall(f"{command}\r\n".encode(errors="surrogateescape"))
        while (reply := self._line())[3:4] == "-":
            pass
        if reply.startswith(("2", "3")):
            return True
        # Greylisting says 451 too, but not with 4.3.x, and not before it knows the recipient.
        early = not command.startswith(("RCPT", "DATA"))
        broken = reply.startswith(("451 4.3.", "452 4.3.")) or (early and reply.startswith("451"))
        if not self.refusal or (broken and not self._broken):
            self.refusal = sanitize(f"{command or 'the connection'} got {reply}")
        self._broken |= broken
        return False

    def _line(self) -> str:
        self._link.settimeout(max(self._deadline - time.monotonic(), 0.01))
        if not (line := self._lines.readline(4096)):
            raise ConnectionError("connection closed")
        return line.decode(errors="replace").strip()
