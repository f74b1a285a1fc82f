"""Changes the configuration file, keeping the operator's comments and layout."""

import os
import tempfile
import tomllib
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import tomlkit

from idmx_milter.admin.accounts import make_directory
from idmx_milter.config import values
from idmx_milter.config.load import parse_config, signing_tables
from idmx_milter.config.model import KeyFile, Signing
from idmx_milter.config.table import setting_name

_PREVIOUS = frozenset(["previous_selector", "previous_key"])


def template() -> str:
    return files("idmx_milter").joinpath("config.example.toml").read_text()


def with_signing(text: str, tables: Iterable[Signing]) -> str:
    """Sets the keys of these domains, adding the tables that are missing."""
    wanted = {
        signing.current.key_id.domain: _settings(signing.current, "")
        | _settings(signing.previous, "previous_")
        for signing in tables
    }
    plain = tomllib.loads(text)
    section = next((name for name in plain if setting_name(name) == "signing"), "signing")
    present = {values.signing_name(name) for name, _ in signing_tables(plain.get(section, {}))}
    if present & wanted.keys():  # tomlkit keeps the layout, but is slow
        document = tomlkit.parse(text)
        for name, table in signing_tables(document[section]):
            settings = wanted.pop(values.signing_name(name), {})
            spelled = {setting_name(key): key for key in table}
            for dropped in _PREVIOUS.intersection(spelled).difference(settings) if settings else ():
                del table[spelled[dropped]]
            table.update({spelled.get(key, key): value for key, value in settings.items()})
        text = tomlkit.dumps(document)
    added = [f'[{section}."{domain}"]\n{tomlkit.dumps(new)}' for domain, new in wanted.items()]
    return "\n".join([f"{text.rstrip()}\n", *added]).lstrip()


def _settings(key: KeyFile | None, prefix: str) -> dict[str, str]:
    return {f"{prefix}selector": key.key_id.selector, f"{prefix}key": str(key.path)} if key else {}


def write_config(path: Path, text: str) -> None:
    """Replaces the file in one step, and only with a valid one."""
    parse_config(text, path)
    path = path.resolve()
    if not path.parent.exists():
        make_directory(path.parent, 0o755)
    old = path.stat() if path.exists() else None
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
        os.fchmod(file.fileno(), old.st_mode if old else 0o644)
        if old:
            os.fchown(file.fileno(), old.st_uid, old.st_gid)
    Path(file.name).replace(path)
