"""A receiver that follows the draft, but for the fault that it is given."""

import hashlib
import json
import re
import secrets
import time

from idmx_milter.protocol.body import BodyParser, boundary_of
from idmx_milter.protocol.components import RequestHead
from idmx_milter.protocol.envelope import Envelope
from idmx_milter.protocol.signature import SignatureError, read_claim
from tests.lab import answers

SIZE = 26_214_400
CAPABILITIES = {"max_message_size": SIZE, "discovery_pin_max_age": 604_800}
HEADERS = {"content-type": "application/json", "cache-control": "max-age=3600"}


class Refused(Exception):
    pass


def require(holds, status, identifier, cause):
    if not holds:
        raise Refused(status, identifier, cause)


class Faulty:
    """Each argument is a fault.

    overlooks: a pattern; where it matches the cause of a refusal, the request is accepted.
    refuses: a test of an exchange; where it holds, a correct request is refused.
    edit: changes the list of results. replay: "fresh" or "refused".
    """

    def __init__(
        self,
        domain,
        signer,
        *,
        members=None,
        headers=None,
        unknown_version=None,
        overlooks=None,
        refuses=None,
        edit=None,
        replay=None,
        records_refusals=False,
        problem_type="application/problem+json",
    ):
        self._domain, self._signer = domain, signer
        self._capabilities = answers.respond(
            200, CAPABILITIES | (members or {}), HEADERS | (headers or {})
        )
        self._unknown_version = unknown_version or answers.problem(
            404, "unsupported_version", versions=["v1"]
        )
        self._overlooks, self._refuses, self._edit = overlooks, refuses, edit
        self._replay, self._records_refusals = replay, records_refusals
        self._problem_type = problem_type
        self._records = {}
        self.delivered = []

    async def get(self, exchange):
        known = exchange.headers[":path"] == "/v1/capabilities"
        await (self._capabilities if known else self._unknown_version)(exchange)

    async def post(self, exchange):
        await exchange.complete.wait()
        try:
            document = self._deliver(exchange, self._verify(exchange))
        except Refused as refusal:
            status, identifier, cause = refusal.args
            if self._records_refusals:
                self._records.setdefault(exchange.key, (None, None))
            if not (self._overlooks and re.search(self._overlooks, cause)):
                headers = {"content-type": self._problem_type}
                await answers.problem(status, identifier, headers, detail=cause)(exchange)
                return
            document = {"results": []}
        await exchange.respond(200, document, {"content-type": "application/json"})

    def _verify(self, exchange):
        headers, body = exchange.headers, bytes(exchange.body)
        require(len(body) <= SIZE, 413, "message_too_large", "too large")
        require(not (self._refuses and self._refuses(exchange)), 400, "invalid_request", "picky")
        require(re.fullmatch(r"[\w.~-]+", exchange.key), 400, "invalid_request", "key syntax")
        fields = {name: [value] for name, value in headers.items()}
        try:
            request = RequestHead("POST", headers[":authority"], headers[":path"], fields)
            claim = read_claim(request, time.time())
            require(claim.key_id == self._signer.key_id, 401, "invalid_signature", "no such key")
            claim.check_key(self._signer.key.public_key())
            claim.check_body(hashlib.sha256(body).digest())
            parser = BodyParser(boundary_of(headers["content-type"]))
            parser.feed(body)
            parser.close()
            envelope = Envelope.parse(parser.envelope, 100)
            claim.check_sender(envelope.sender)
        except SignatureError as error:
            raise Refused(401, "invalid_signature", str(error)) from None
        except ValueError as error:
            raise Refused(400, "invalid_request", str(error)) from None
        require(envelope.domain == self._domain, 403, "policy_rejected", "not ours")
        return envelope

    def _deliver(self, exchange, envelope):
        digest = exchange.headers["content-digest"]
        if record := self._records.get(exchange.key):
            same = record[0] == digest and self._replay != "refused"
            require(same, 409, "idempotency_conflict", "key in use")
            if self._replay != "fresh":
                return record[1]
        self.delivered += [str(to) for to in envelope.recipients if to.local == "bob"]
        results = [
            answers.result(str(to))
            if to.local == "bob"
            else answers.result(str(to), "rejected", "recipient_not_found")
            for to in envelope.recipients
        ]
        results = self._edit(results) if self._edit else results
        document = json.dumps({"results": results, "id": secrets.token_hex(4)}).encode()
        self._records[exchange.key] = (digest, document)
        return document
