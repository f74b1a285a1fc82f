"""Gives the memory of past work back to the system."""

import ctypes

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


async def return_memory() -> None:
    """One round of a chore. glibc keeps freed buffers until it is asked. musl does not."""
    if _TRIM:
        _TRIM(0)
