"""One Postfix instance, reached through its own commands."""

import enum
import functools
import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from idmx_milter.postfix.settings import files
from idmx_milter.postfix.settings.expansion import values_by_service
from idmx_milter.postfix.settings.names import HOOKS
from idmx_milter.postfix.settings.syntax import Service, without_proxy
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.errors import OperatorError

_SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/usr/local/sbin"])
_LOOKUP_TIMEOUT = 10


class PostfixError(OperatorError):
    pass


class Reload(enum.Enum):
    """Each value ends the sentence "Postfix is wired"."""

    DONE = " and reloaded"
    NOT_RUNNING = ", but not running"
    OUT_OF_REACH = ", but this process cannot signal it: run 'postfix reload' where it runs"


@functools.cache
def find_tool(name: str) -> str:
    if not (path := shutil.which(name, path=_SEARCH_PATH)):
        raise PostfixError(f"the command '{name}' is missing; is Postfix installed?")
    return path


@dataclass(frozen=True)
class Postfix:
    """Every method blocks; daemons call them in a thread."""

    config_dir: Path

    def command(self, tool: str, *arguments: str) -> list[str]:
        return [find_tool(tool), "-c", str(self.config_dir), *arguments]

    def run(
        self,
        tool: str,
        *arguments: str,
        lines: Iterable[str] = (),
        quiet_statuses: Sequence[int] = (0,),
        timeout: float = 60,
        cwd: Path | None = None,
    ) -> str:
        try:
            done = subprocess.run(
                self.command(tool, *arguments),
                input="".join(f"{line}\n" for line in lines),
                capture_output=True,
                encoding="utf-8",
                errors="surrogateescape",
                timeout=timeout,
                cwd=cwd,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise PostfixError(f"{tool} gave no answer in {timeout} s") from None
        except OSError as error:
            raise PostfixError(f"{tool}: {error}") from None
        if done.returncode not in quiet_statuses or " fatal: " in done.stderr:
            said = done.stderr.strip() or f"{tool} failed with status {done.returncode}"
            raise PostfixError(sanitize(" ".join(said.splitlines()[-3:]), 500))
        return done.stdout

    def parameters(self, *options: str) -> dict[str, str]:
        pairs = (line.partition("=") for line in self.run("postconf", *options).split("\n") if line)
        return {name.strip(): value.strip() for name, _, value in pairs}

    def services(self) -> tuple[Service, ...]:
        """Unexpanded."""
        path = self.config_dir / "master.cf"
        try:
            return files.services(files.read(path))
        except (OSError, ValueError) as error:
            raise PostfixError(sanitize(f"{path}: {error}", 500)) from None

    def require_configuration(self) -> None:
        if not (self.config_dir / "main.cf").exists():
            raise PostfixError(f"{self.config_dir} has no main.cf; check postfix.config_dir")

    def settings(self, *options: str) -> Settings:
        self.require_configuration()
        # What we add through these is no rule of the operator's, and must not be taken for one.
        services = [functools.reduce(Service.without_option, HOOKS, s) for s in self.services()]
        expand = functools.partial(self.parameters, "-x", *options)
        seen = values_by_service(self.parameters(*options), services, expand)
        expanded = (s.with_options({n: seen[s.key][n] for n in s.options}) for s in services)
        return Settings(expand(), tuple(expanded), seen)

    def lookup(self, tables: Sequence[str], keys: Iterable[str], cwd: Path) -> dict[str, str]:
        """The first value for each key that has one. `cwd` anchors relative socket paths."""
        if not tables:
            return {}
        # The proxymap service is private to Postfix, so open those tables directly.
        direct = map(without_proxy, tables)
        found = self.run(
            "postmap",
            *("-q", "-", *direct),
            lines=dict.fromkeys(keys),
            quiet_statuses=(0, 1),
            timeout=_LOOKUP_TIMEOUT,
            cwd=cwd,
        )
        pairs = (line.partition("\t") for line in found.split("\n") if line)
        return {key: value for key, _, value in pairs}

    def reload(self) -> Reload:
        if not self.is_running():
            return Reload.NOT_RUNNING
        if not self._can_signal_master():  # `postfix reload` would report success all the same
            return Reload.OUT_OF_REACH
        self.run("postfix", "reload")
        return Reload.DONE

    def _can_signal_master(self) -> bool:
        """In another container, its process ID means nothing or another process."""
        queue = Path(self.parameters("-x", "queue_directory")["queue_directory"])
        try:
            process = int((queue / "pid" / "master.pid").read_text())
            os.kill(process, 0)
            return Path(f"/proc/{process}/comm").read_text() == "master\n"
        except (OSError, ValueError):
            return False

    def is_running(self) -> bool:
        done = subprocess.run(self.command("postfix", "status"), capture_output=True, check=False)
        return done.returncode == 0
