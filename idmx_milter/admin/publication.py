"""Asks DNS about many domains side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from idmx_milter.config.model import KeyFile
from idmx_milter.net import resolver
from idmx_milter.net.resolver import DnsError
from idmx_milter.outbound.keys import Keyring, publication_fault
from idmx_milter.protocol.signature import Signer
from idmx_milter.protocol.text import sanitize

Item = TypeVar("Item")
T = TypeVar("T")

_AT_ONCE = 64  # dnsmasq refuses more than 150


def ask_all(ask: Callable[[Item], Awaitable[T]], items: Sequence[Item]) -> list[T | DnsError]:
    async def one(item: Item, places: asyncio.Semaphore) -> T | DnsError:
        async with places:
            try:
                return await ask(item)
            except DnsError as error:
                return error

    async def every() -> list[T | DnsError]:
        places = asyncio.Semaphore(_AT_ONCE)
        first = await asyncio.gather(*(one(item, places) for item in items[:_AT_ONCE]))
        rest = items[_AT_ONCE:]
        if all(isinstance(answer, DnsError) and answer.timed_out for answer in first):
            return first + first[:1] * len(rest)  # the resolver is dead
        return first + await asyncio.gather(*(one(item, places) for item in rest))

    return asyncio.run(every())


def key_faults(keys: Sequence[KeyFile], keyring: Keyring) -> dict[KeyFile, str | DnsError | None]:
    """For each key, why receivers would refuse it. Raises OperatorError for a bad key file."""

    async def fault(signer: Signer) -> str | None:
        if not (found := (await publication_fault(signer))[0]):
            return None
        # A DNS host's form may have kept the quotes or backslashes of a zone file.
        records, _ = await resolver.query_txt(str(signer.key_id))
        held = " and ".join(sanitize(record.decode("latin-1"), 120) for record in records[:2])
        return f"{found} (DNS holds: {held})" if records else found

    return dict(zip(keys, ask_all(fault, list(map(keyring.signer, keys))), strict=True))


def fault_text(fault: str | DnsError | None) -> str | None:
    return f"DNS gave no answer: {fault}" if isinstance(fault, DnsError) else fault
