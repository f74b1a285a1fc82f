"""Prints postfix-idmx(8), taking each command's section from its own --help."""

import os
import subprocess
import sys
from pathlib import Path

from idmx_milter import __version__
from idmx_milter.cli.main import COMMANDS

_RUN = "from idmx_milter.cli.main import main; main()"


def _section(command: str) -> str:
    text = subprocess.check_output(
        [sys.executable, "-c", _RUN, command, "--help"],
        env=os.environ | {"COLUMNS": "72"},
        text=True,
    )
    escaped = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    lines = "".join(f"\\&{line}\n" for line in escaped.splitlines())
    return f".SS {command}\n.nf\n{lines}.fi\n"


if __name__ == "__main__":
    page = Path(__file__).with_name("postfix-idmx.8.in").read_text()
    commands = "".join(map(_section, COMMANDS))
    print(page.replace("@VERSION@", __version__).replace("@COMMANDS@\n", commands), end="")
