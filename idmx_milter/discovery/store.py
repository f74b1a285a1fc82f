"""Pins and routes, stored durably. `status` reads them too."""

import json
import sqlite3
from collections.abc import Callable
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from idmx_milter.config.model import Config
from idmx_milter.discovery.endpoint import Advertisement
from idmx_milter.protocol.domain import Domain

AT_ONCE = 1.0  # as `release_at`: the operator's own route waits for nothing

MIGRATIONS = (
    """
    CREATE TABLE pins (
        domain TEXT PRIMARY KEY,
        advertisement TEXT NOT NULL,
        fetched REAL NOT NULL,
        expires REAL NOT NULL
    ) WITHOUT ROWID;
    CREATE TABLE routes (
        domain TEXT PRIMARY KEY,
        reason TEXT NOT NULL,
        basis TEXT NOT NULL,
        since REAL NOT NULL,
        valid_until REAL NOT NULL,
        release_at REAL,
        refresh_at REAL NOT NULL,
        used_at REAL NOT NULL,
        listed INTEGER NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX routes_by_refresh ON routes (refresh_at);
    CREATE INDEX routes_to_unlist ON routes (domain) WHERE listed AND valid_until = 0
    """,
    """
    DROP INDEX routes_to_unlist;
    ALTER TABLE routes DROP COLUMN since;
    ALTER TABLE routes DROP COLUMN listed;
    CREATE TABLE failures (
        domain TEXT PRIMARY KEY,
        since REAL NOT NULL,
        reason TEXT NOT NULL
    ) WITHOUT ROWID
    """,
)


def store_path(config: Config) -> Path:
    return config.outbound_dir / "discovery.sqlite"


@dataclass(frozen=True)
class Pin:
    domain: Domain
    advertisement: Advertisement
    fetched: float
    expires: float

    @property
    def renew_at(self) -> float:
        return (self.fetched + self.expires) / 2


@dataclass(frozen=True)
class Route:
    """The last decision on a domain that has advertised IDMX."""

    domain: Domain
    reason: str
    basis: str  # the settings that it was made under; when they change it is made again
    valid_until: float  # 0 if it is not routed
    release_at: float | None  # from then on, only committed mail keeps it routed
    refresh_at: float
    used_at: float

    def lingers(
        self,
        now: float,
        has_unfinished: Callable[[Domain], bool],
        has_committed: Callable[[Domain], bool],
    ) -> bool:
        """Whether deliveries keep the domain routed although the route has ended."""
        if self.release_at is None or now < self.release_at:
            return has_unfinished(self.domain)
        return self.release_at != AT_ONCE and has_committed(self.domain)


@dataclass(frozen=True)
class Failure:
    """A domain's capabilities have not been fetched since, although we have tried."""

    domain: Domain
    since: float
    reason: str


def read_failure(connection: sqlite3.Connection, domain: Domain) -> Failure | None:
    row = connection.execute("SELECT * FROM failures WHERE domain = ?", [domain]).fetchone()
    return Failure(*row) if row else None


def write_failure(connection: sqlite3.Connection, failure: Failure) -> None:
    connection.execute("INSERT OR IGNORE INTO failures VALUES (?, ?, ?)", astuple(failure))
    connection.execute("UPDATE routes SET refresh_at = 0 WHERE domain = ?", [failure.domain])


def delete_failure(connection: sqlite3.Connection, domain: Domain) -> None:
    connection.execute("DELETE FROM failures WHERE domain = ?", [domain])


def read_pins(connection: sqlite3.Connection, now: float) -> list[Pin]:
    return [_pin(row) for row in connection.execute("SELECT * FROM pins WHERE expires > ?", [now])]


def read_pin(connection: sqlite3.Connection, domain: Domain, now: float) -> Pin | None:
    query = "SELECT * FROM pins WHERE domain = ? AND expires > ?"
    row = connection.execute(query, [domain, now]).fetchone()
    return _pin(row) if row else None


def _pin(row: sqlite3.Row) -> Pin:
    domain, advertisement, fetched, expires = row
    return Pin(domain, Advertisement.from_json(json.loads(advertisement)), fetched, expires)


def write_pin(connection: sqlite3.Connection, pin: Pin) -> None:
    row = (pin.domain, json.dumps(pin.advertisement.to_json()), pin.fetched, pin.expires)
    connection.execute("REPLACE INTO pins VALUES (?, ?, ?, ?)", row)
    renew = "UPDATE routes SET refresh_at = min(refresh_at, ?) WHERE domain = ?"
    connection.execute(renew, [pin.renew_at, pin.domain])


def delete_pin(connection: sqlite3.Connection, domain: Domain) -> bool:
    return connection.execute("DELETE FROM pins WHERE domain = ?", [domain]).rowcount > 0


def read_routes(connection: sqlite3.Connection, where: str = "1", *values: object) -> list[Route]:
    columns = ", ".join(field.name for field in fields(Route))
    rows = connection.execute(f"SELECT {columns} FROM routes WHERE {where}", values)
    return [Route(*row) for row in rows]


def read_route(connection: sqlite3.Connection, domain: Domain) -> Route | None:
    return next(iter(read_routes(connection, "domain = ?", domain)), None)


def write_route(connection: sqlite3.Connection, route: Route) -> None:
    connection.execute("REPLACE INTO routes VALUES (?, ?, ?, ?, ?, ?, ?)", astuple(route))
