"""Gives the memory of past work back to the system."""

import ctypes

_LIBC = ctypes.CDLL(None)
_TRIM = getattr(_LIBC, "malloc_trim", None)
_PR_SET_THP_DISABLE = 41


def use_small_pages() -> None:
    """pyreqwest's allocator asks for pages of 2 MiB, and leaves most of each one unused."""
    _LIBC.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


async def return_memory() -> None:
    """One round of a chore. glibc keeps freed buffers until it is asked. musl does not."""
    if _TRIM:
        _TRIM(0)
