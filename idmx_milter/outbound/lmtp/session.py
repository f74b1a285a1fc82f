"""The transport: an LMTP server that takes queued mail from Postfix's lmtp client."""

import asyncio
import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from idmx_milter.outbound.delivery.dispatcher import Dispatcher
from idmx_milter.outbound.delivery.runner import Report
from idmx_milter.outbound.delivery.state import State
from idmx_milter.outbound.faults import LocalFaults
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
from idmx_milter.postfix import names
from idmx_milter.postfix.conflicts import fallback_asks_us
from idmx_milter.postfix.snapshot import SnapshotWatcher
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.spool import CHUNK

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


class LmtpSession:
    def __init__(
        self,
        dispatcher: Dispatcher,
        watcher: SnapshotWatcher,
        faults: LocalFaults,
        spool_directory: Path,
        for_receipts: bool,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._dispatcher = dispatcher
        self._watcher = watcher
        self._faults = faults
        self._spool_directory = spool_directory
        self._for_receipts = for_receipts  # see Fallback.request_report
        self._reader = reader
        self._writer = writer
        self._parser = LmtpParser()
        self._replies: list[str] = []
        self._forwarded: dict[str, str] = {}
        self._transaction: _Transaction | None = None

    async def serve(self) -> None:
        try:
            self._reply("220 postfix-idmx LMTP")
            while self._flush() and (data := await self._reader.read(CHUNK)):
                for event in self._parser.feed(data):
                    if isinstance(event, Data):
                        await self._take(event)
                    elif event.verb == "QUIT":
                        self._reply("221 2.0.0 Bye")
                        return
                    else:
                        self._reply(self._obey(event))
        except ProtocolError as error:
            self._reply(f"421 4.5.2 {error}")
        except ConnectionError:
            pass  # Postfix keeps the message, and the ledger what became of it
        finally:
            self._flush()
            self._writer.close()

    def _reply(self, reply: str) -> None:
        self._replies.append(reply + "\r\n")

    def _flush(self) -> bool:
        """Returns whether Postfix is still there."""
        if self._writer.is_closing():
            return False
        if self._replies:
            self._writer.write("".join(self._replies).encode())
            self._replies.clear()
        return True

    def _postfix_listens(self) -> bool:
        return not (self._writer.is_closing() or self._reader.at_eof())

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

    async def _take(self, data: Data) -> None:
        transaction = self._transaction
        assert transaction
        try:
            if not transaction.failure:
                transaction.content.feed(data.content)
        except OSError as error:
            transaction.failure = error.with_traceback(None)
            transaction.content.body.close()
        if not data.last:
            return
        self._transaction = None
        if self._for_receipts or transaction.is_requeued_receipt:
            self._reply("\r\n".join([_RECEIPT] * len(transaction.recipients)))
        elif transaction.failure:
            text = self._faults.report(transaction.forwarded.get("IDENT", ""), transaction.failure)
            self._reply("\r\n".join([f"452 4.3.1 {text}"] * len(transaction.recipients)))
        else:
            await self._deliver(transaction)

    async def _deliver(self, transaction: _Transaction) -> None:
        mail = Mail.read(
            transaction.sender,
            transaction.content,
            self._watcher.snapshot,
            submission_id=sanitize(transaction.forwarded.get("IDENT", ""), 40),
            queued=True,
            helo=transaction.forwarded.get("HELO", ""),
            parameters=transaction.parameters,
        )
        by_domain: dict[Domain, list[Address]] = defaultdict(list)
        for domain, address in transaction.recipients:
            by_domain[domain].append(address)
        reports = await self._dispatcher.deliver(mail, by_domain, PATIENCE, self._postfix_listens)
        for domain, address in transaction.recipients:
            self._reply(_reply_for(reports[domain], address))
        if self._flush() and self._postfix_listens():
            for report in reports.values():
                self._dispatcher.confirm(mail, report, list(report.recipients))


def _reply_for(report: Report, address: Address) -> str:
    recipient = report.recipients[address.name]
    code = _CODES.get(recipient.state, 451)
    # The token lets `postqueue -j` lead from a queued message to its ledger entry.
    mark = f" [idmx:{report.entry.delivery.token}]" if report.entry and code == 451 else ""
    return f"{code} {code // 100}{recipient.dsn[1:]} {sanitize(recipient.text, 470)}{mark}"
