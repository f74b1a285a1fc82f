"""A daemon's place in the state directory, which it makes again after a wipe.

The state directory is root's and sticky, like /tmp: each daemon may add entries, and can
neither rename nor delete those of another.
"""

import os
import stat
from pathlib import Path

from idmx_milter.runtime.errors import Fatal


def own_directory(path: Path) -> None:
    """Makes it if it is missing, and refuses what another account has put in its place."""
    try:
        if not path.parent.is_dir():
            path.parent.mkdir()
            path.parent.chmod(0o755)
        path.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise Fatal(f"cannot make {path}: {error.strerror}; run 'postfix-idmx setup'") from None
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or os.geteuid() not in (0, found.st_uid):
        raise Fatal(f"{path} is not a directory of this user; run 'postfix-idmx setup'")
