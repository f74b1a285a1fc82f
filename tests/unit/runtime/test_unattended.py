"""The policy daemon reads the ledger while the milter is dead, or just starting."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from idmx_milter.runtime.database import open_durable, open_unattended

MIGRATIONS = ["CREATE TABLE rows (value)"]


def in_another_process(path, code):
    """SQLite shares locks and the log's index within a process."""
    prelude = "import os, pathlib, sys; from idmx_milter.runtime.database import *"
    script = f"{prelude}; path = pathlib.Path(sys.argv[1]); {code}"
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_it_leaves_the_empty_log_of_a_daemon_that_has_just_started(tmp_path):
    open_durable(path := tmp_path / "db", MIGRATIONS).close()
    with closing(open_durable(path, MIGRATIONS)):
        in_another_process(
            path, "c = open_unattended(path); c.execute('SELECT * FROM rows'); c.close()"
        )
        assert Path(f"{path}-wal").exists()


@pytest.mark.parametrize("ending", ["c.close()", "pass", "os.unlink(f'{path}-shm')"])
def test_it_reads_all_that_a_daemon_left(tmp_path, ending):
    write = f"c = open_durable(path, {MIGRATIONS}); c.execute('INSERT INTO rows VALUES (7)')"
    in_another_process(path := tmp_path / "db", f"{write}; {ending}; os._exit(0)")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with closing(open_unattended(path)) as connection:
        assert [row["value"] for row in connection.execute("SELECT * FROM rows")] == [7]
    assert before == {file: file.read_bytes() for file in before}
