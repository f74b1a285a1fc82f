"""What a receiver's SPF check makes of an address (RFC 7208)."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from idmx_milter.net.resolver import TIMEOUT

# Its own, so that a dead resolver holds up nothing else that runs in a thread.
_THREADS = ThreadPoolExecutor(64, "spf")


def check_spf(address: str, domain: str) -> str:
    """pass, fail, softfail, neutral, none, temperror or permerror. Blocks for about TIMEOUT."""
    import dns.exception
    import spf  # pyspf, as in policyd-spf; it brings in all of dnspython's resolver

    try:
        return str(spf.check2(address, f"postmaster@{domain}", domain, querytime=TIMEOUT)[0])
    except dns.exception.DNSException:  # it passes on the rarer ones
        return "temperror"


async def spf_result(address: str, domain: str) -> str:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, check_spf, address, domain)
