"""Chooses the key that signs for a domain: one that receivers will find in DNS."""

import logging

from idmx_milter.config.model import Config
from idmx_milter.net.resolver import DnsError
from idmx_milter.outbound.keys import Keyring, PublishedKeys, publication_fault
from idmx_milter.outbound.unsigned import NO_KEY_FOR, no_key, unsigned_log
from idmx_milter.postfix.routing import hosting
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot, SnapshotWatcher
from idmx_milter.postfix.settings.threads import ask_tables
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.key_id import KeyId
from idmx_milter.protocol.signature import Signer
from idmx_milter.runtime.caches import LookupCache, SingleFlight, TtlCache
from idmx_milter.runtime.errors import OperatorError

log = logging.getLogger(__name__)

_RECHECK_PUBLISHED = 300
_RECHECK_MISSING = 60
_RECHECK_AFTER_ERROR = 2
_RECHECK_HOSTING = 5


class CannotSign(Exception):
    pass


def load_signers(config: Config) -> Keyring:
    keyring = Keyring(config)
    keyring.require_files()
    return keyring


class Signers:
    def __init__(self, keyring: Keyring, watcher: SnapshotWatcher) -> None:
        self._keyring = keyring
        self._last_seen = PublishedKeys(keyring.config)
        self._doubted: set[KeyId] = set()  # the resolver may hold an old record of these
        self._faults: TtlCache[KeyId, str] = TtlCache()  # empty for a published key
        self._checks: SingleFlight[KeyId, str] = SingleFlight()
        self._unsigned = unsigned_log(keyring.config.outbound_dir)
        self._watcher = watcher
        self._hosted: LookupCache[tuple[PostfixSnapshot, Domain], bool] = LookupCache(_hosts)

    def replace(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self._faults.clear()

    async def choose(self, domain: Domain) -> Signer:
        """Call it only for mail that no stranger sent: it asks DNS, and remembers the domain."""
        keyring, faults = self._keyring, []
        tables = keyring.config.signing
        if domain not in tables.named and not await self._is_hosted(domain):
            unhosted = f"{NO_KEY_FOR}{domain}, which Postfix does not host"
            raise CannotSign(unhosted if tables.wildcard else no_key(domain))
        signing = tables.get(domain)
        for key_file in signing.keys if signing else ():
            try:
                signer = keyring.signer(key_file)
            except OperatorError as error:
                faults.append(str(error))
                continue
            if not (fault := await self._fault(signer)):
                self._unsigned.forget(domain)
                return signer
            faults.append(fault)
        reason = faults[0] if faults else no_key(domain)
        self._unsigned.note(domain, reason)
        raise CannotSign(reason)

    async def _is_hosted(self, domain: Domain) -> bool:
        try:
            return await self._hosted.get((await self._watcher.current(), domain))
        except (PostfixError, OSError) as error:
            raise CannotSign(f"we cannot tell whether Postfix hosts {domain}: {error}") from None

    def doubt(self, signer: Signer) -> None:
        """After a receiver has refused the key, the next message checks it afresh."""
        self._doubted.add(signer.key_id)
        self._faults.forget(signer.key_id)

    async def _fault(self, signer: Signer) -> str:
        if (fault := self._faults.get(signer.key_id)) is None:
            fault = await self._checks.join(signer.key_id, lambda: self._check(signer))
        return fault

    async def _check(self, signer: Signer) -> str:
        doubted = signer.key_id in self._doubted
        try:
            fault, ttl = await publication_fault(signer, afresh=doubted)
        except DnsError as error:
            fault = (
                None if signer in self._last_seen else f"our key record cannot be checked: {error}"
            )
            lifetime: float = _RECHECK_MISSING if error.timed_out else _RECHECK_AFTER_ERROR
        else:
            self._last_seen.note(signer, published=not fault)
            lifetime = min(ttl, _RECHECK_MISSING if fault else _RECHECK_PUBLISHED)
            if doubted and not fault:
                self._doubted.discard(signer.key_id)
        if not doubted and signer.key_id in self._doubted:
            lifetime = 0  # a receiver has refused it meanwhile
        if fault:
            log.warning("not signing with %s: %s", signer.key_id, fault)
        self._faults.set(signer.key_id, fault or "", lifetime)
        return fault or ""


async def _hosts(key: tuple[PostfixSnapshot, Domain]) -> tuple[bool, float]:
    snapshot, domain = key
    return bool(await ask_tables(lambda: hosting.hosted(snapshot, [domain]))), _RECHECK_HOSTING
