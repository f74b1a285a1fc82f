"""One TOML table, read key by key, so that whatever is left over is a mistake."""

import difflib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from idmx_milter.config import values
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.errors import OperatorError

T = TypeVar("T")
Default = TypeVar("Default")


class Table:
    def __init__(self, file: Path, name: str, content: object) -> None:
        self.file = file
        self._name = name
        if not isinstance(content, dict):
            raise OperatorError(f"{file}: {name}: expected a table, written [{name}]")
        self._unread: dict[str, object] = {}
        for written, value in content.items():
            if (key := setting_name(written)) in self._unread:
                raise self.error(key, "is set twice")
            self._unread[key] = value
        self._known: list[str] = []

    def error(self, key: str, problem: str) -> OperatorError:
        where = ".".join(filter(None, [self._name, sanitize(key)]))
        return OperatorError(f"{self.file}: {where}: {problem}")

    def get(self, key: str, read: Callable[[object], T], default: Default) -> T | Default:
        self._known.append(key)
        if key not in self._unread:
            return default
        value = self._unread.pop(key)
        try:
            return read(value)
        except ValueError as error:
            written = json.dumps(value, default=str)
            secret = key == "store" or "://" in written  # a URL may hold a password
            found = "" if secret else f" (found {sanitize(written, 60)})"
            raise self.error(key, f"{error}{found}") from None

    def require(self, key: str, read: Callable[[object], T]) -> T:
        value = self.get(key, read, None)
        if value is None:
            typos = difflib.get_close_matches(key, self._unread, n=1, cutoff=0.75)
            hint = f"; is '{sanitize(typos[0])}' a misspelling of it?" if typos else ""
            raise self.error(key, f"is required{hint}")
        return value

    def table(self, key: str) -> "Table | None":
        return self.get(key, lambda content: Table(self.file, key, content), None)

    def path(self, value: object) -> Path:
        """A reader for paths. A relative one starts at the file's directory."""
        return self.file.parent / values.text(value)

    def finish(self) -> None:
        for key in self._unread:
            close = difflib.get_close_matches(key, self._known, n=1)
            mend = (
                f"did you mean '{close[0]}'?" if close else f"known here: {', '.join(self._known)}"
            )
            raise self.error(key, f"unknown setting; {mend}")


def setting_name(written: str) -> str:
    return written.strip().lower().replace("-", "_")
