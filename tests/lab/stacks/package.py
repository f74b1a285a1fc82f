"""The product as the Debian package runs it: its own accounts, and no way back to root."""

import itertools
import shutil
import sys
import sysconfig
from pathlib import Path

from idmx_milter.admin.accounts import BRIDGE, SENDER
from tests.lab.host import Host
from tests.lab.namespace import bind, run

CHECKOUT = Path(__file__).parents[3]
MAIL_OWNER = "vmail"
# The first two as in packaging/debian/postinst.
_GROUPS = {SENDER: ("postdrop", "postfix"), BRIDGE: ("postdrop",), MAIL_OWNER: ()}


def install_package(lab):
    """Adds the accounts inside the lab's mounts, and returns a command that they can run."""
    _add_accounts(lab.directory / "etc")
    root = lab.directory / "package"
    # The checkout may lie in a directory that only root can enter.
    for name in ("idmx_milter", "policy_service"):
        shutil.copytree(CHECKOUT / name, root / name)
    run("chmod", "-R", "a+rX", root)
    (root / "libraries").mkdir()
    run("mount", "--bind", "-o", "ro", sysconfig.get_path("purelib"), root / "libraries")
    command = root / "postfix-idmx"
    command.write_text(
        f"#!{Path(sys.executable).resolve()} -I\n"
        "import sys\n"
        f"sys.path[:0] = ['{root}', '{root}/libraries']\n"
        "from idmx_milter.cli.main import main\n"
        "sys.exit(main())\n"
    )
    command.chmod(0o755)
    return (str(command),)


def _add_accounts(etc):
    users, groups = (
        [row for line in lines if (row := line.split(":"))[0] not in _GROUPS]
        for lines in (Path("/etc", name).read_text().splitlines() for name in ("passwd", "group"))
    )
    taken = {row[2] for row in users + groups}
    free = (number for number in map(str, itertools.count(5000)) if number not in taken)
    for account, memberships in _GROUPS.items():
        number = next(free)
        users.append([account, "x", number, number, "", "/nonexistent", "/usr/sbin/nologin"])
        groups.append([account, "x", number, ""])
        for row in groups:
            if row[0] in memberships:
                row[3] = f"{row[3]},{account}".lstrip(",")
    for name, rows in (("passwd", users), ("group", groups)):
        (etc / name).write_text("".join(":".join(row) + "\n" for row in rows))
        bind(etc / name, f"/etc/{name}")


def _as_unit(account, capability=""):
    """The account and the capabilities of the systemd unit, but none of its sandbox."""
    return [
        *("setpriv", f"--reuid={account}", f"--regid={account}", "--init-groups", "--no-new-privs"),
        *(f"--{kind}=-all{capability}" for kind in ("bounding-set", "inh-caps", "ambient-caps")),
    ]


class PackagedHost(Host):
    def __init__(self, lab, domain, address, catch_all=False, command=None):
        super().__init__(lab, domain, address, catch_all, lab.command)
        self.milter.command[:0] = self.policy.command[:0] = _as_unit(SENDER)
        self.bridge.command[:0] = _as_unit(BRIDGE, ",+net_bind_service")
