"""Starts and stops the units of the Debian package, where they are installed."""

import subprocess
from pathlib import Path

from idmx_milter.config.load import DEFAULT_PATH
from idmx_milter.config.model import Config
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.errors import OperatorError

DAEMONS = ("policy", "milter", "bridge")  # in the order to start them


def needed_daemons(config: Config) -> list[str]:
    return [name for name in DAEMONS if (config.inbound if name == "bridge" else config.signing)]


def unit(daemon: str) -> str:
    return f"postfix-idmx-{daemon}.service"


def manages(config: Config) -> bool:
    """The units run the default configuration, and no other."""
    return (
        config.path == DEFAULT_PATH
        and Path("/run/systemd/system").is_dir()
        and _systemctl("cat", unit("milter")).returncode == 0
    )


def start_command(config: Config, daemon: str) -> str:
    if manages(config):
        return f"systemctl start {unit(daemon)}"
    option = "" if config.path == DEFAULT_PATH else f" --config {config.path}"
    return f"postfix-idmx{option} {daemon}"


def start(daemon: str) -> None:
    start_unit(unit(daemon))


def stop(daemon: str) -> None:
    stop_unit(unit(daemon))


def start_unit(name: str) -> None:
    """Restarts one that runs, since not every setting can be reloaded. A daemon drains first."""
    _link("enable", name)
    if _systemctl("restart", name).returncode:
        raise OperatorError(f"{name} did not start; 'journalctl -u {name}' tells why")


def stop_unit(name: str) -> None:
    """A unit that stays enabled must not keep the package from being removed."""
    try:
        _link("disable", name)
    except OperatorError as error:
        print(f"{name} may start again at the next boot: {error}")
    _require("stop", name)


def _link(verb: str, name: str) -> None:
    # With --root, systemctl edits the links itself. While Debian is being upgraded, the
    # running systemd is older than systemctl and may not understand its request to do so.
    _require("--root=/", verb, name)
    _systemctl("daemon-reload")


def _require(*arguments: str) -> None:
    if (done := _systemctl(*arguments)).returncode:
        raise OperatorError(f"'systemctl {' '.join(arguments)}' failed: {sanitize(done.stderr)}")


def _systemctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["systemctl", *arguments], capture_output=True, text=True, check=False)
