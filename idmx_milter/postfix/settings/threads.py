"""Threads for asking Postfix's tables. One that hangs must not use up those of other work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_POOL = ThreadPoolExecutor(6, thread_name_prefix="tables")


def ask_tables(question: Callable[[], T]) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(_POOL, question)
