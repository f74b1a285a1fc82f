"""The ledger's daily counts: how they are added to, kept small, and read."""

import sqlite3
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

OTHERS = ""  # stands for the domains or reasons that came when the day's rows were used up

_FIRST_FORMAT_WITH_DETAILS = 3


@dataclass
class Tally:
    """Numbers of recipients."""

    paths: Counter[tuple[str, str]] = field(default_factory=Counter)  # by path and domain
    # By domain, and the milliseconds within which they were accepted.
    latencies: Counter[tuple[str, int]] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)  # for SMTP
    examples: dict[str, str] = field(default_factory=dict)  # a reason's latest domain


@dataclass(frozen=True)
class _Table:
    name: str
    key: tuple[str, ...]
    unbounded: str  # the column of the key whose values are not ours to choose
    rows_a_day: int

    def add(self, connection: sqlite3.Connection, day: int, new: Mapping[Any, int]) -> None:
        same = " AND ".join(f"{column} = :{column}" for column in ("day", *self.key))
        update = f"UPDATE {self.name} SET recipients = recipients + :recipients WHERE {same}"
        columns = ("day", *self.key, "recipients")
        insert = f"INSERT INTO {self.name} ({', '.join(columns)}) VALUES (:{', :'.join(columns)})"
        room = None
        for key, recipients in new.items():
            row = dict(zip(columns, (day, *key, recipients), strict=True))
            if connection.execute(update, row).rowcount:
                continue
            if room is None:
                used = connection.execute(f"SELECT count(*) FROM {self.name} WHERE day = ?", [day])
                room = self.rows_a_day - used.fetchone()[0]
            if (room := room - 1) < 0:
                row[self.unbounded] = OTHERS
            if room >= 0 or not connection.execute(update, row).rowcount:
                connection.execute(insert, row)


_PATHS = _Table("counts", ("path", "domain"), "domain", 3000)
_LATENCIES = _Table("latencies", ("domain", "within"), "domain", 5000)
_REASONS = _Table("smtp_reasons", ("reason",), "reason", 200)


def add(connection: sqlite3.Connection, day: int, tally: Tally) -> None:
    _PATHS.add(connection, day, tally.paths)
    _LATENCIES.add(connection, day, tally.latencies)
    _REASONS.add(connection, day, {(reason,): count for reason, count in tally.reasons.items()})
    connection.executemany(
        "UPDATE smtp_reasons SET example = ? WHERE day = ? AND reason = ?",
        [(domain, day, reason) for reason, domain in tally.examples.items() if domain],
    )


def forget(connection: sqlite3.Connection, before_day: int) -> None:
    for table in (_PATHS, _LATENCIES, _REASONS):
        connection.execute(f"DELETE FROM {table.name} WHERE day < ?", [before_day])


def read(connection: sqlite3.Connection) -> Tally:
    """The sum of all days. The milter may not have migrated the ledger yet."""

    def sums(table: _Table) -> Counter[Any]:
        key = ", ".join(table.key)
        query = f"SELECT {key}, sum(recipients) FROM {table.name} GROUP BY {key}"
        return Counter({tuple(row)[:-1]: row[-1] for row in connection.execute(query)})

    tally = Tally(sums(_PATHS))
    if connection.execute("PRAGMA user_version").fetchone()[0] >= _FIRST_FORMAT_WITH_DETAILS:
        tally.latencies = sums(_LATENCIES)
        tally.reasons = Counter({reason: count for (reason,), count in sums(_REASONS).items()})
        query = "SELECT reason, example FROM smtp_reasons WHERE example != '' ORDER BY day"
        tally.examples = dict(map(tuple, connection.execute(query)))
    return tally
