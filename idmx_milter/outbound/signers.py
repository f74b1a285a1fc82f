"""Chooses the key that signs for a domain: one that receivers will find in DNS."""

import logging

from idmx_milter.config.model import Config
from idmx_milter.discovery.cache import Cache
from idmx_milter.net.resolver import DnsError
from idmx_milter.outbound.keys import load_signer, publication_fault
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.key_record import KeyId, format_record
from idmx_milter.protocol.signature import Signer
from idmx_milter.runtime.caches import SingleFlight, TtlCache

log = logging.getLogger(__name__)

_RECHECK_PUBLISHED = 300
_RECHECK_MISSING = 60
_RECHECK_AFTER_ERROR = 2
_LAST_SEEN_FOR = 86_400  # how long a published key is relied on while DNS is down


class CannotSign(Exception):
    pass


def load_signers(config: Config) -> dict[Domain, list[Signer]]:
    return {domain: list(map(load_signer, each.keys)) for domain, each in config.signing.items()}


class Signers:
    def __init__(self, signers: dict[Domain, list[Signer]], cache: Cache) -> None:
        self._signers = signers
        self._cache = cache
        self._faults: TtlCache[KeyId, str] = TtlCache()  # empty for a published key
        self._checks: SingleFlight[KeyId, str] = SingleFlight()

    def replace(self, signers: dict[Domain, list[Signer]]) -> None:
        self._signers = signers
        self._faults.clear()

    async def choose(self, domain: Domain) -> Signer:
        faults = []
        for signer in self._signers.get(domain, ()):
            if not (fault := await self._fault(signer)):
                return signer
            faults.append(fault)
        raise CannotSign(faults[0] if faults else f"there is no signing key for {domain}")

    def doubt(self, signer: Signer) -> None:
        """After a receiver has refused the key, the next message checks it again."""
        self._faults.forget(signer.key_id)

    async def _fault(self, signer: Signer) -> str:
        if (fault := self._faults.get(signer.key_id)) is None:
            fault = await self._checks.join(signer.key_id, lambda: self._check(signer))
        return fault

    async def _check(self, signer: Signer) -> str:
        seen = f"published {signer.key_id} {format_record(signer.key.public_key())}"
        try:
            fault, ttl = await publication_fault(signer)
        except DnsError as error:
            fault = None if self._cache.get(seen) else f"our key record cannot be checked: {error}"
            lifetime: float = _RECHECK_MISSING if error.timed_out else _RECHECK_AFTER_ERROR
        else:
            self._cache.set(seen, not fault, _LAST_SEEN_FOR)
            lifetime = min(ttl, _RECHECK_MISSING if fault else _RECHECK_PUBLISHED)
        if fault:
            log.warning("not signing with %s: %s", signer.key_id, fault)
        self._faults.set(signer.key_id, fault or "", lifetime)
        return fault or ""
