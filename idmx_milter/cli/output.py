"""How the commands write times and tables."""

import time
from collections.abc import Iterator, Sequence

SHOWN = 50


def moment(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = ([cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows)
    return ["  " + "  ".join(cells).rstrip() for cells in padded]


def section(
    title: str, heads: Sequence[str], rows: Sequence[Sequence[str]], left_out: int = 0
) -> Iterator[str]:
    """A table of the first rows. `left_out` counts those that the caller has not even read."""
    yield f"\n{title}:" + ("" if rows else " none")
    if rows:
        yield from columns([heads, *rows[:SHOWN]])
    if more := len(rows[SHOWN:]) + left_out:
        yield f"  and {more} more; --json prints all"
