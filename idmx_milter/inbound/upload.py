"""Takes a request body in: hashes it, splits it, stamps the message and spools it."""

import hashlib

from idmx_milter.inbound.refusal import Code, Refusal
from idmx_milter.protocol.body import BodyError, BodyParser
from idmx_milter.protocol.envelope import Envelope, EnvelopeError
from idmx_milter.protocol.trace import Stamper, TooManyResults
from idmx_milter.runtime.spool import Spool


class Upload:
    """A malformed body is reported only by `finish`, since a wrong digest takes precedence."""

    def __init__(self, boundary: str, stamper: Stamper, content: Spool) -> None:
        self.digest = hashlib.sha256()
        self.eight_bit = False
        self.content = content
        self._parser = BodyParser(boundary)
        self._stamper = stamper
        self._fault: BodyError | None = None

    def feed(self, piece: bytes) -> None:
        self.digest.update(piece)
        if self._fault is None:
            try:
                self._store(self._stamper.feed(self._parser.feed(piece)))
            except BodyError as error:
                self._fault = error
            except TooManyResults as error:
                raise Refusal(Code.MESSAGE_TOO_LARGE, error) from None

    def finish(self) -> None:
        try:
            if self._fault:
                raise self._fault
            self._store(self._stamper.feed(self._parser.close()) + self._stamper.close())
        except BodyError as error:
            raise Refusal(Code.INVALID_BODY, error) from None
        except TooManyResults as error:
            raise Refusal(Code.MESSAGE_TOO_LARGE, error) from None

    def envelope(self, max_recipients: int) -> Envelope:
        """It is there as soon as any of the message is."""
        try:
            return Envelope.parse(self._parser.envelope or b"", max_recipients)
        except EnvelopeError as error:
            errors = [{"pointer": fault.pointer, "detail": fault.detail} for fault in error.faults]
            raise Refusal(Code.INVALID_ENVELOPE, error, members={"errors": errors}) from None

    def _store(self, data: bytes) -> None:
        self.eight_bit = self.eight_bit or not data.isascii()
        try:
            self.content.write(data)
        except OSError as error:
            detail = "the message cannot be stored now"
            raise Refusal(Code.STORAGE_UNAVAILABLE, detail, cause=f"spool: {error}") from None
