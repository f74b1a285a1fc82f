"""A daemon's place in the state directory, which it makes again after a wipe.

The state directory is root's and sticky, like /tmp: each daemon may add entries, and can
neither rename nor delete those of another.
"""

import os
import stat
from collections import Counter
from pathlib import Path
from typing import Literal

from idmx_milter.runtime.errors import OperatorError

_MOST_REQUESTS = 5  # in a row: each adds a mount to the units, and some faults are beyond root
_unanswered: Counter[Path] = Counter()


def own_directory(path: Path) -> None:
    """Makes it if it is missing, and refuses what another account has put in its place."""
    try:
        if not path.parent.is_dir():
            path.parent.mkdir()
            path.parent.chmod(0o755)
        path.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise beyond_our_rights(path, error) from None
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or os.geteuid() not in (0, found.st_uid):
        raise OperatorError(f"{path} is not a directory of this user; run 'postfix-idmx setup'")
    settled(path)


def beyond_our_rights(path: Path, error: OSError) -> OperatorError:
    """Asks root to mend the state directory, and returns the error to raise meanwhile."""
    _unanswered[path] += 1
    if _unanswered[path] <= _MOST_REQUESTS:
        ask_root("mend")
    return OperatorError(f"cannot make {path}: {error.strerror}; run 'postfix-idmx setup'")


def settled(path: Path) -> None:
    del _unanswered[path]


def ask_root(request: Literal["mend", "reload"]) -> None:
    """Under systemd, idmx-state-directory.path waits for these files."""
    if directory := os.environ.get("RUNTIME_DIRECTORY"):
        Path(directory, request).touch()
