"""What packaging/ says by hand stays true to the code."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from idmx_milter import __version__

PACKAGING = Path(__file__).parents[3] / "packaging"


def test_the_changelog_is_at_this_version():
    changelog = (PACKAGING / "debian" / "changelog").read_text()
    assert changelog.startswith(f"postfix-idmx ({__version__}) ")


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
