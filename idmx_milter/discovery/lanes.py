"""The links by which Postfix reaches the LMTP socket: one for each domain that has had a route."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from idmx_milter.postfix.settings import names
from idmx_milter.protocol.domain import Domain, parse_domain
from idmx_milter.runtime.stamps import Stamps, stamps_of


class Lanes:
    def __init__(self, queue_directory: Path) -> None:
        self._queue_directory = queue_directory
        self._directory = queue_directory / names.LANES
        self._directory.mkdir(exist_ok=True)
        self._directory.chmod(0o755)
        self._checked: Stamps = ()

    def add(self, domain: Domain) -> None:
        with contextlib.suppress(FileExistsError):
            link = self._queue_directory / names.lane(domain)
            link.symlink_to(Path("..", Path(names.LMTP_SOCKET).name))

    def restore(self, domains: Iterable[Domain]) -> None:
        """Makes again those that were deleted. While nothing changes, it costs one stat."""
        if (stamps := stamps_of([self._directory])) != self._checked:
            present = self._present()
            for domain in (each for each in domains if names.lane(each) not in present):
                self.add(domain)
            self._checked = stamps

    def domains(self) -> set[Domain]:
        """But for those whose name was too long for a socket's address."""
        found = set()
        for link in self._directory.iterdir():
            with contextlib.suppress(ValueError):
                found.add(parse_domain(link.name))
        return found

    def keep_only(self, domains: Iterable[Domain]) -> None:
        for lane in self._present() - set(map(names.lane, domains)):
            (self._queue_directory / lane).unlink()

    def _present(self) -> set[str]:
        return {f"{names.LANES}/{link.name}" for link in self._directory.iterdir()}
