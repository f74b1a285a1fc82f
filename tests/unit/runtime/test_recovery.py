import asyncio
import os
import shutil
import sqlite3
import threading

import pytest

from idmx_milter.runtime import recovery
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.recovery import RecoveringDatabase, note_path

MIGRATIONS = ["CREATE TABLE t (a)"]
DAMAGE = {
    "garbage": lambda content: b"garbage" * 1000,
    "emptied": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "zeroed inside": lambda content: content[:8192] + bytes(len(content) - 8192),
}


async def filled(path):
    database = RecoveringDatabase(path, MIGRATIONS)
    await add_rows(database, 500)
    database.reader.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return database


async def add_rows(database, count):
    await database.write(
        lambda db: db.executemany("INSERT INTO t VALUES (?)", [["x" * 99]] * count)
    )
    return database.reader.execute("SELECT count(*) FROM t").fetchone()[0]


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_set_aside(tmp_path, damage, running):
    path = tmp_path / "db"

    async def run():
        database = await filled(path)
        if not running:
            await database.close()
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
        database = database if running else RecoveringDatabase(path, MIGRATIONS)
        await database.watch()
        return await add_rows(database, 1)

    assert asyncio.run(run()) == 1
    assert f"it is kept as {path}.damaged" in note_path(path).read_text()
    assert (tmp_path / "db.damaged").exists()


def test_damage_that_is_met_during_a_check_brings_the_next_one_forward(tmp_path, monkeypatch):
    path, loop_met_it = tmp_path / "db", threading.Event()
    monkeypatch.setattr(recovery, "_CHECKING_SHARE", 1e-9)  # as if the file were huge

    async def run():
        database = await filled(path)
        with monkeypatch.context() as patch:
            patch.setattr(recovery, "damage_in", lambda _: loop_met_it.wait(30) and None)
            check = asyncio.create_task(database.watch())
            await asyncio.sleep(0)
            path.write_bytes(b"garbage" * 1000)
            with pytest.raises(sqlite3.Error) as met:
                await add_rows(database, 1)
            database.suspect(met.value)
            loop_met_it.set()
            await check
        await database.watch()

    asyncio.run(run())
    assert (tmp_path / "db.damaged").exists()


def test_a_file_that_is_deleted_while_in_use_is_started_anew(tmp_path):
    path = tmp_path / "state" / "db"
    path.parent.mkdir()

    async def run():
        database = await filled(path)
        await add_rows(database, 1)
        shutil.rmtree(path.parent)
        await database.watch()
        await add_rows(database, 1)
        await database.close()
        return await add_rows(RecoveringDatabase(path, MIGRATIONS), 0)

    assert asyncio.run(run()) == 1
    assert "was deleted" in note_path(path).read_text()


def test_a_sound_file_and_one_from_a_later_release_are_left_alone(tmp_path):
    async def run():
        database = await filled(tmp_path / "db")
        await database.watch()
        await database.close()
        with pytest.raises(OperatorError, match="later release"):
            RecoveringDatabase(tmp_path / "db", [])

    asyncio.run(run())
    assert [path.name for path in tmp_path.iterdir() if "-" not in path.name] == ["db"]


def test_a_file_is_read_again_only_once_it_has_been_written(tmp_path, monkeypatch):
    path, checks = tmp_path / "db", []
    monkeypatch.setattr(recovery, "_CHECKING_SHARE", float("inf"))  # no rest between checks
    monkeypatch.setattr(recovery, "damage_in", checks.append)

    async def run():
        database = await filled(path)
        for _ in range(3):
            await database.watch()
        assert len(checks) == 1
        os.utime(f"{path}-wal", ns=(1, 1))
        await database.watch()
        assert len(checks) == 2

    asyncio.run(run())
