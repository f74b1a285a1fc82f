"""The transport: an LMTP server that takes queued mail from Postfix's lmtp client."""

import asyncio
import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from idmx_milter.outbound.delivery.dispatcher import Dispatcher, Reports
from idmx_milter.outbound.delivery.early_connection import EarlyConnection
from idmx_milter.outbound.delivery.faults import LocalFaults
from idmx_milter.outbound.delivery.runner import Report
from idmx_milter.outbound.delivery.state import State
from idmx_milter.outbound.lmtp.parser import (
    Command,
    Data,
    LmtpParser,
    ProtocolError,
    parse_path,
    parse_xforward,
)
from idmx_milter.outbound.message.content import MessageContent
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.postfix.routing.conflicts import fallback_asks_us
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.text import sanitize

log = logging.getLogger(__name__)

PATIENCE = 30  # then Postfix gets its lmtp process back, and the attempt goes on
TOKEN = re.compile(r"\[idmx:([0-9a-f]{16})\]")

_EXTENSIONS = ("PIPELINING", "8BITMIME", "SMTPUTF8", "ENHANCEDSTATUSCODES", "XFORWARD HELO IDENT")
_RECEIPT = "250 2.0.0 report on mail that was accepted over IDMX"
_CODES = {State.ACCEPTED: 250, State.HANDED_OVER: 250, State.REJECTED: 550}
_OK = "250 2.0.0 Ok"


@dataclass
class _Transaction:
    sender: Address | None
    parameters: tuple[str, ...]
    forwarded: dict[str, str]
    content: MessageContent
    recipients: list[tuple[Domain, Address]] = field(default_factory=list)
    failure: OSError | None = None

    @property
    def is_requeued_receipt(self) -> bool:
        return self.forwarded.get("HELO") == names.RECEIPT_HELO and not self.content.body.size


class LmtpSession(asyncio.Protocol):
    def __init__(
        self,
        dispatcher: Dispatcher,
        early: EarlyConnection,
        watcher: SnapshotWatcher,
        faults: LocalFaults,
        spool_directory: Path,
        for_receipts: bool,
    ) -> None:
        self._dispatcher = dispatcher
        self._early = early
        self._watcher = watcher
        self._faults = faults
        self._spool_directory = spool_directory
        self._for_receipts = for_receipts  # see Fallback.request_report
        self._delivering = False  # commands that follow the content wait for its replies
        self._parser = LmtpParser()
        self._replies: list[str] = []
        self._forwarded: dict[str, str] = {}
        self._transaction: _Transaction | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._link = cast(asyncio.Transport, transport)
        self._link.write(b"220 postfix-idmx LMTP\r\n")

    def data_received(self, data: bytes) -> None:
        """If Postfix goes away, it keeps the message, and the ledger what became of it."""
        try:
            events = self._parser.feed(data)
            while not (self._delivering or self._link.is_closing()) and (
                event := next(events, None)
            ):
                if isinstance(event, Data):
                    self._take(event)
                elif event.verb == "QUIT":
                    self._leave("221 2.0.0 Bye")
                else:
                    self._reply(self._obey(event))
        except ProtocolError as error:
            self._leave(f"421 4.5.2 {error}")
        self._flush()

    def _reply(self, reply: str) -> None:
        self._replies.append(reply + "\r\n")

    def _leave(self, reply: str) -> None:
        self._reply(reply)
        self._flush()
        self._link.close()

    def _flush(self) -> None:
        if self._replies and self._postfix_listens():
            self._link.write("".join(self._replies).encode())
        self._replies.clear()

    def _postfix_listens(self) -> bool:
        return not self._link.is_closing()

    def _obey(self, command: Command) -> str:
        """Faults are temporary: no misunderstanding with Postfix may bounce mail."""
        transaction = self._transaction
        try:
            match command.verb:
                case "LHLO":
                    self._transaction = None
                    # Without the hook, we could not have Postfix write a success report.
                    dsn = not self._for_receipts and fallback_asks_us(self._watcher.snapshot)
                    lines = ("postfix-idmx", *["DSN"] * dsn, *_EXTENSIONS[:-1])
                    return "".join(f"250-{line}\r\n" for line in lines) + f"250 {_EXTENSIONS[-1]}"
                case "XFORWARD":
                    self._forwarded |= parse_xforward(command.argument)
                case "MAIL" if not transaction:
                    self._begin(*parse_path(command.argument))
                case "RCPT" if transaction:
                    path, parameters = parse_path(command.argument)
                    address = Address.parse(path, tuple(parameters))
                    if not (domain := address.domain):
                        return "451 4.1.2 IDMX needs a domain name; check transport_maps"
                    transaction.recipients.append((domain, address))
                case "DATA" if transaction and transaction.recipients:
                    self._parser.start_data()
                    return "354 End data with <CR><LF>.<CR><LF>"
                case "RSET":
                    self._transaction, self._forwarded = None, {}
                case "NOOP":
                    pass
                case _:
                    return "451 4.5.1 Command unknown or out of sequence"
        except ValueError as error:
            return f"451 4.5.2 {error}"
        return _OK

    def _begin(self, sender: str, parameters: list[str]) -> None:
        kept = tuple(
            p for p in parameters if p.upper().startswith(("BODY=", "SMTPUTF8", "RET=", "ENVID="))
        )
        content = MessageContent(self._spool_directory)
        address = Address.parse(sender) if sender else None
        self._transaction = _Transaction(address, kept, self._forwarded, content)
        self._forwarded = {}

    def _take(self, data: Data) -> None:
        transaction = self._transaction
        assert transaction
        try:
            if not transaction.failure and transaction.content.feed(data.content):
                self._early.open(domain for domain, _ in transaction.recipients)
        except OSError as error:
            transaction.failure = error.with_traceback(None)
            transaction.content.body.close()
        if not data.last:
            return
        self._transaction = None
        if self._for_receipts or transaction.is_requeued_receipt:
            self._reply("\r\n".join([_RECEIPT] * len(transaction.recipients)))
        else:
            self._deliver(transaction)

    def _deliver(self, transaction: _Transaction) -> None:
        mail = Mail.read(
            transaction.sender,
            transaction.content,
            self._watcher.snapshot,
            submission_id=sanitize(transaction.forwarded.get("IDENT", ""), 40),
            queued=True,
            helo=transaction.forwarded.get("HELO", ""),
            parameters=transaction.parameters,
        )
        if transaction.failure:
            text = self._faults.defer(mail, transaction.failure)
            self._reply("\r\n".join([f"452 4.3.1 {text}"] * len(transaction.recipients)))
            return
        by_domain: dict[Domain, list[Address]] = defaultdict(list)
        for domain, address in transaction.recipients:
            by_domain[domain].append(address)

        def answer(reports: Reports) -> None:
            for domain, address in transaction.recipients:
                self._reply(_reply_for(reports[domain], address))
            heard, self._delivering = self._postfix_listens(), False
            self.data_received(b"")  # a QUIT may be waiting
            for report in reports.values() if heard else ():
                self._dispatcher.confirm(mail, report, list(report.recipients))

        self._delivering = True
        self._dispatcher.start(mail, by_domain, PATIENCE, answer, self._postfix_listens)


def _reply_for(report: Report, address: Address) -> str:
    recipient = report.recipients[address.name]
    code = _CODES.get(recipient.state, 451)
    # The token lets `postqueue -j` lead from a queued message to its ledger entry.
    mark = f" [idmx:{report.entry.delivery.token}]" if report.entry and code == 451 else ""
    return f"{code} {code // 100}{recipient.dsn[1:]} {sanitize(recipient.text, 470)}{mark}"
