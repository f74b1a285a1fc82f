"""The milter's callbacks. libmilter runs them in its own threads."""

import asyncio
import concurrent.futures
import functools
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import milter

from idmx_milter.outbound.counts import Counts, MailPath
from idmx_milter.outbound.delivery.early_connection import EarlyConnection
from idmx_milter.outbound.message.content import MessageContent
from idmx_milter.outbound.message.mail import POSTED_AS, domain_of
from idmx_milter.outbound.milter.allowance import Allowances
from idmx_milter.outbound.milter.direct import DirectDelivery
from idmx_milter.outbound.milter.prefetch import DISCOVERY_WAIT, RoutePrefetch
from idmx_milter.outbound.milter.submission import SmtpPath, Submission, Target
from idmx_milter.outbound.milter.triage import Triage
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.errors import OperatorError

log = logging.getLogger(__name__)

T = TypeVar("T")
Context = Any  # milter's context object

# Postfix skips these stages or does not wait for a reply to them. It next waits at DATA.
_PROTOCOL = (
    milter.P_NOHELO
    | milter.P_NOUNKNOWN
    | milter.P_NR_CONN
    | milter.P_NR_MAIL
    | milter.P_NR_RCPT
    | milter.P_NR_HDR
    | milter.P_NR_EOH
    | milter.P_NR_BODY
    | milter.P_HDR_LEADSPC
)
_SLACK = 0.2  # seconds that the event loop has to hand a result over
_ACTIONS = milter.ADDHDRS | milter.DELRCPT | milter.SETSYMLIST
# Asked for by name, so that the operator's milter_*_macros do not matter.
_MACROS = {
    milter.M_CONNECT: "{daemon_port}",
    milter.M_ENVFROM: "{auth_type} {auth_authen} {tls_version} {mail_mailer}",
    milter.M_ENVRCPT: "{rcpt_mailer}",
    milter.M_DATA: "i",
    **dict.fromkeys((milter.M_HELO, milter.M_EOH, milter.M_EOM), ""),  # or each header brings some
}


@dataclass
class _SmtpClient:
    client: str
    client_port: int
    server_port: int | None
    submission: Submission | None = None
    name: str = ""  # whose allowance it uses: the login, the address, or none for `sendmail`


class Milter:
    """Whatever goes wrong here, Postfix keeps the message."""

    def __init__(
        self,
        triage: Triage,
        prefetch: RoutePrefetch,
        direct: DirectDelivery,
        early: EarlyConnection,
        counts: Counts,
    ) -> None:
        self._triage = triage
        self._prefetch = prefetch
        self._allowances = Allowances()
        self._direct = direct
        self._early = early
        self._counts = counts
        self._loop = asyncio.get_running_loop()
        self.accepting = True

    def start(self, socket: Path, ended: Callable[[], None]) -> None:
        for stage in ("connect", "envfrom", "envrcpt", "header", "eoh", "body", "eom", "abort"):
            silent = stage not in ("eom", "abort")
            getattr(milter, f"set_{stage}_callback")(_guarded(getattr(self, f"_{stage}"), silent))
        milter.set_exception_policy(milter.ACCEPT)
        milter.set_flags(_ACTIONS)
        milter.setconn(f"unix:{socket}")
        milter.setbacklog(1024)
        try:
            milter.register("postfix-idmx", negotiate=_negotiate, data=_guarded(self._data, False))
            milter.opensocket(True)
        except milter.error:
            raise OperatorError(f"cannot listen on {socket}; run 'postfix-idmx setup'") from None
        socket.chmod(0o660)

        def serve() -> None:
            try:
                milter.main()
            finally:
                self._loop.call_soon_threadsafe(ended)

        threading.Thread(target=serve, name="libmilter", daemon=True).start()

    def _wait(self, client: _SmtpClient, work: Coroutine[Any, Any, T], timeout: float) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            with self._allowances.waiting(client.name, timeout):
                return future.result(timeout)
        except concurrent.futures.TimeoutError:
            future.cancel()
            raise TimeoutError(f"no result in {timeout:.1f} s") from None

    def _connect(self, context: Context, _name: str, _family: int, address: object) -> int:
        client, port = address[:2] if isinstance(address, tuple) else ("", -1)
        server_port = context.getsymval("{daemon_port}") or ""
        context.setpriv(
            _SmtpClient(client, port, int(server_port) if server_port.isdecimal() else None)
        )
        return int(milter.NOREPLY)

    def _envfrom(self, context: Context, *arguments: bytes) -> int:
        connection: _SmtpClient = context.getpriv()
        # For `sendmail` mail Postfix makes up a client at port 0, and resolves no address.
        local = connection.client_port == 0 and not context.getsymval("{mail_mailer}")
        connection.name = "" if local else context.getsymval("{auth_authen}") or connection.client
        connection.submission = Submission(
            _path(arguments),
            None if local else connection.client,
            connection.server_port,
            authenticated=bool(context.getsymval("{auth_type}")),
            encrypted=bool(context.getsymval("{tls_version}")),
        )
        return int(milter.NOREPLY)

    def _envrcpt(self, context: Context, *arguments: bytes) -> int:
        if submission := context.getpriv().submission:
            path, mailer = _path(arguments), context.getsymval("{rcpt_mailer}") or None
            submission.targets.append(Target(path, domain_of(path.bare), mailer))
        return int(milter.NOREPLY)

    def _data(self, context: Context) -> int:
        connection: _SmtpClient = context.getpriv()
        submission, config = connection.submission, self._triage.config.current
        if submission is None or not self.accepting or config.outbound.rollout.mode == "off":
            return int(milter.ACCEPT)
        submission.queue_id = context.getsymval("i") or ""
        patience = self._allowances.begin(connection.name, config.outbound.wait_allowance)
        verdict = self._triage.judge(submission, may_wait=patience > 0)
        submission.patience = config.outbound.longest_wait
        if not verdict.look_up:
            for target in verdict.unrouted:
                reason = verdict.reasons[target.domain] if target.domain else ""
                self._counts.add(MailPath.SMTP, 1, target.domain or "", reason)
        elif patience and config.outbound.rollout.mode == "on":
            longest, began = min(submission.patience, DISCOVERY_WAIT), time.monotonic()
            preparing = self._prefetch.prepare(submission, verdict, min(patience, longest - _SLACK))
            self._wait(connection, preparing, longest)
            submission.patience -= time.monotonic() - began
        else:
            asyncio.run_coroutine_threadsafe(
                self._prefetch.prepare(submission, verdict, 0), self._loop
            )
        if not verdict.collect or submission.patience < 2 * _SLACK:
            return int(milter.ACCEPT)  # its body need not pass through here
        submission.content = MessageContent(config.outbound_dir)
        return int(milter.CONTINUE)

    def _header(self, context: Context, name: str, value: bytes) -> int:
        return self._body(context, b"%s:%s\r\n" % (name.encode(), value.replace(b"\n", b"\r\n")))

    def _eoh(self, context: Context) -> int:
        return self._body(context, b"\r\n")

    def _body(self, context: Context, chunk: bytes) -> int:
        if (submission := context.getpriv().submission) and submission.content.feed(chunk):
            self._early.open(target.domain for target in submission.targets)
        return int(milter.NOREPLY)

    def _eom(self, context: Context) -> int:
        connection: _SmtpClient = context.getpriv()
        submission, connection.submission = connection.submission, None
        if submission is None or not self.accepting:
            return int(milter.ACCEPT)
        deadline = time.monotonic() + submission.patience - _SLACK
        try:
            delivering = self._direct.deliver(submission, deadline)
            result = self._wait(connection, delivering, submission.patience)
        except TimeoutError:  # its requests go on
            _note_request(context, submission)
            raise
        if result is None:
            return int(milter.ACCEPT)
        try:
            for path in dict.fromkeys(path.written for path in result.delivered):
                context.delrcpt(path)
            if result.leaves_a_request:
                _note_request(context, submission)
            if refusal := result.refusal:
                context.setreply("550", refusal.dsn, sanitize(refusal.text, 470).replace("%", "%%"))
        except milter.error:
            # If Postfix has kept the message, the transport finds the result in the ledger.
            names = ", ".join(path.written for path in result.delivered)
            log.warning(
                "%s: Postfix left before it heard the result; delivered: %s",
                submission.queue_id,
                names or "none",
            )
            return int(milter.ACCEPT)
        self._loop.call_soon_threadsafe(self._direct.conclude, submission, result)
        return int(milter.REJECT if refusal else milter.ACCEPT)

    def _abort(self, context: Context) -> int:
        _let_go(context)
        return int(milter.CONTINUE)


def _note_request(context: Context, submission: Submission) -> None:
    """So that the transport can make the same request again, even without the ledger."""
    if submission.posted_as:
        context.addheader(POSTED_AS, submission.posted_as.decode().replace("\r\n", "\n"))


def _negotiate(context: Context, offered: list[int]) -> int:
    if offered[0] & _ACTIONS != _ACTIONS or offered[1] & _PROTOCOL != _PROTOCOL:
        log.error("Postfix offers an old milter protocol; run 'postfix-idmx setup'")
        return int(milter.REJECT)  # Postfix goes on without this milter
    offered[:] = [_ACTIONS, _PROTOCOL, 0, 0]
    for stage, macros in _MACROS.items():
        context.setsymlist(stage, macros)
    return int(milter.CONTINUE)


def _guarded(callback: Callable[..., int], silent: bool) -> Callable[..., int]:
    """After an error the message is let go, so that a part of it is never delivered."""

    @functools.wraps(callback)
    def guarded(context: Context, *arguments: object) -> int:
        try:
            return callback(context, *arguments)
        except Exception as error:
            expected = isinstance(error, OSError | OperatorError | sqlite3.Error)
            log.warning("leaving a message to the queue: %s", error, exc_info=not expected)
            _let_go(context)
            return int(milter.NOREPLY if silent else milter.ACCEPT)

    return guarded


def _let_go(context: Context) -> None:
    if connection := context.getpriv():
        connection.submission = None


def _path(arguments: tuple[bytes, ...]) -> SmtpPath:
    written, *parameters = (argument.decode(errors="replace") for argument in arguments)
    return SmtpPath(written, tuple(parameters))
