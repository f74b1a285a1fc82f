"""The remedy for a file of Postfix's that the milter's account may not read."""

import os
import re
import shlex
from pathlib import Path

from idmx_milter.admin import accounts

# As Postfix's tools say it, and as Python does.
_DENIED = re.compile(
    r"(?<![^\s\"])(/[^\s:\"]+)\"?: Permission denied|Permission denied: '(/[^']+)'"
)
_INDEXES = (".db", ".lmdb", ".cdb")


def denied_file(failure: str) -> Path | None:
    found = _DENIED.search(failure)
    return Path(found[1] or found[2]) if found else None


def remedy(file: Path) -> str:
    """Call it with the rights of that account, which is in the group postfix."""
    closed = next((d for d in reversed(file.resolve().parents) if not os.access(d, os.X_OK)), None)
    if closed:
        names, mode = [closed], "g+x"
    else:
        # postmap gives a new index the group and mode of its source.
        source = file.with_suffix("")
        names, mode = [file, *[source] * (file.suffix in _INDEXES and source.is_file())], "640"
    quoted = shlex.join(map(str, names))
    return (
        f"the milter runs as {accounts.SENDER}, which must read that file too; run\n"
        f"chgrp postfix {quoted}; chmod {mode} {quoted}"
    )
