"""A choice of certificate authorities, in place of the system's."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from idmx_milter.runtime.stamps import Stamps


class Authorities(NamedTuple):
    file: str
    directories: str  # with colons between them
    stamps: Stamps  # so that a change makes another choice

    @contextlib.contextmanager
    def as_the_systems(self) -> Iterator[None]:
        """While an HTTP client is built. It offers no other way to leave the system's out."""
        chosen = {"SSL_CERT_FILE": self.file or os.devnull, "SSL_CERT_DIR": self.directories}
        before = {name: os.environ.pop(name) for name in chosen if name in os.environ}
        os.environ.update(chosen)
        try:
            yield
        finally:
            for name in chosen:
                del os.environ[name]
            os.environ.update(before)
