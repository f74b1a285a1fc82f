"""Checks a request's signature against the key in DNS (signing §4, §7)."""

import time

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from idmx_milter.config.model import Inbound
from idmx_milter.inbound.quota import Quota
from idmx_milter.inbound.refusal import Code, Refusal
from idmx_milter.inbound.request import HttpRequest
from idmx_milter.inbound.store.base import Store
from idmx_milter.net import resolver
from idmx_milter.protocol import problems
from idmx_milter.protocol.key_id import KeyId
from idmx_milter.protocol.key_record import KeyRecordError, select_key
from idmx_milter.protocol.signature import Claim, SignatureError, read_claim
from idmx_milter.runtime.caches import LookupCache

LONGEST_HIT = 3600  # signing §4.3
LONGEST_MISS = 300
MAX_WAITING = 128


class Verifier:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._keys = LookupCache(look_up_key)
        self._waiting = Quota("requests that wait for a key lookup", shares=2)

    async def verify(self, request: HttpRequest, inbound: Inbound) -> Claim:
        """All that can be checked without the body.

        An address that fails too often gets no more lookups. Keys that are known still
        work from it, so one broken sender does not stop others behind the same address.
        """
        try:
            return await self._verify(request, inbound)
        except Refusal as refusal:
            # A displaced request leaves its lookup running, so those must be few too.
            if refusal.code.type is problems.INVALID_SIGNATURE or refusal.code is Code.DISPLACED:
                await self._count_failures(request, inbound, 1)
            raise

    async def _verify(self, request: HttpRequest, inbound: Inbound) -> Claim:
        if request.head.authority not in inbound.hostnames:
            raise Refusal(Code.UNKNOWN_AUTHORITY, f"this server is not {request.head.authority}")
        try:
            claim = read_claim(request.head, time.time())
            key = self._keys.peek(claim.key_id) or await self._fetch(claim.key_id, request, inbound)
            if isinstance(key, str):
                raise Refusal(Code.KEY_UNUSABLE, f"{claim.key_id}: {key}")
            claim.check_key(key)
        except SignatureError as error:
            raise Refusal(Code.INVALID_SIGNATURE, error) from None
        return claim

    async def _fetch(
        self, key_id: KeyId, request: HttpRequest, inbound: Inbound
    ) -> Ed25519PublicKey | str:
        with self._waiting.hold(request, 1, MAX_WAITING):
            await self._count_failures(request, inbound, 0)
            try:
                return await request.wait_for(self._keys.get(key_id))
            except resolver.DnsError as error:
                detail = f"DNS gave no answer for {key_id}"
                raise Refusal(Code.KEY_LOOKUP_FAILED, detail, cause=error) from None

    async def _count_failures(self, request: HttpRequest, inbound: Inbound, more: int) -> None:
        count, seconds_left = await self._store.count(f"failures:{request.source}", more)
        if count > inbound.limits.failures_per_minute:
            detail = f"too many requests from {request.source} failed verification"
            raise Refusal(Code.TOO_MANY_FAILURES, detail, retry_after=seconds_left)


async def look_up_key(key_id: KeyId) -> tuple[Ed25519PublicKey | str, float]:
    """The key, or why there is none."""
    records, ttl = await resolver.query_txt(str(key_id))
    try:
        return select_key(records), min(ttl, LONGEST_HIT)
    except KeyRecordError as error:
        return str(error), min(ttl, LONGEST_MISS)
