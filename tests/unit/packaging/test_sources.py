"""What packaging/ says by hand stays true to the code."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from idmx_milter import __version__
from idmx_milter.config.load import parse_config
from idmx_milter.config.table import Table

PACKAGING = Path(__file__).parents[3] / "packaging"
EVERY_TABLE = """
[signing."example.org"]
[inbound]
hostnames = ["idmx.example.org"]
domains = ["example.org"]
certificate = "c"
private_key = "k"
[metrics]
listen = "127.0.0.1:9464"
[testing]
"""


def test_the_changelog_is_at_this_version():
    changelog = (PACKAGING / "debian" / "changelog").read_text()
    assert changelog.startswith(f"postfix-idmx ({__version__}) ")


def test_the_man_page_has_every_setting_and_no_other(monkeypatch):
    known = set()
    monkeypatch.setattr(Table, "finish", lambda table: known.update(table._known))
    parse_config(EVERY_TABLE, Path("config.toml"))
    page = (PACKAGING / "postfix-idmx.conf.5").read_text()
    assert set(re.findall(r"(?:\\fB|\.SS \[)(\w+)", page)) == known


@pytest.mark.parametrize(
    ("licence", "part_licence", "refused"),
    [
        ("MIT", "Unlicense OR MIT", None),
        ("GPL-2.0-only", "MIT", "library: the licence 'GPL-2.0-only'"),
        ("MIT", "(MIT OR ISC) AND SSPL-1.0", "part: the licence '(MIT OR ISC) AND SSPL-1.0'"),
    ],
)
def test_the_copyright_file_takes_only_known_licences(tmp_path, licence, part_licence, refused):
    bill = {"components": [{"name": "part", "licenses": [{"expression": part_licence}]}]}
    files = {
        "METADATA": f"Name: library\nVersion: 1\nLicense-Expression: {licence}\n",
        "LICENSE": "Copyright the library's authors",
        "sboms/bill.json": json.dumps(bill),
    }
    files["RECORD"] = "".join(f"library-1.dist-info/{name},,\n" for name in files)
    (tmp_path / "library-1.dist-info" / "sboms").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "library-1.dist-info" / name).write_text(text)
    command = [sys.executable, "-Werror", PACKAGING / "copyright.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    if refused:
        assert done.returncode == 1
        assert done.stderr.startswith(refused)
    else:
        assert "Copyright the library's authors" in done.stdout
        assert f"part: {part_licence}" in done.stdout
