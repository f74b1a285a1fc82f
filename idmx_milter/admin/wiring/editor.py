"""Applies a wiring to a Postfix instance, all of it or none."""

import json
import secrets
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from idmx_milter.admin.wiring import edits
from idmx_milter.admin.wiring.edits import Files, SetupRecord
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings import files, names
from idmx_milter.postfix.settings.instance import Postfix, Reload
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.runtime.errors import OperatorError

# It lives beside main.cf, not in state_dir: root applies it, so no daemon may write it.
RECORD_FILE = "idmx-setup.json"
RECORD_VERSION = 1
_FILES = ("main.cf", "master.cf")


@dataclass(frozen=True)
class Plan:
    current: Files
    wired: Files
    settings: Settings  # as they would be without us
    record: SetupRecord

    @property
    def was_sending(self) -> bool:
        return edits.has_our_items(self.current.main.get("transport_maps", ""))


def plan(postfix: Postfix, config: Config) -> Plan:
    """Takes our wiring out and puts it in again, so any starting point gives the same result."""
    current, record = read_files(postfix), read_record(postfix)
    unwired = edits.unwire(current, record)
    settings = settings_of(postfix, current, unwired)
    secret = current.main.get(names.RESULTS_SECRET) or secrets.token_hex(16)
    wired = edits.wire(unwired, settings, config, secret)
    kept = edits.with_added_options(wired, current, record)
    return Plan(current, kept, settings, edits.record_of(unwired, wired))


def read_files(postfix: Postfix) -> Files:
    postfix.require_configuration()
    return Files(files.parameters(files.read(postfix.config_dir / "main.cf")), postfix.services())


def read_record(postfix: Postfix) -> SetupRecord:
    path = postfix.config_dir / RECORD_FILE
    if not path.exists():
        return SetupRecord({}, {})
    try:
        stored = json.loads(path.read_text())
        if stored["version"] > RECORD_VERSION:
            raise OperatorError(f"{path} is from a later release; install that again")
        main = {name: (before, after) for name, (before, after) in stored["main"].items()}
        return SetupRecord(main, stored["options"])
    except (ValueError, KeyError, TypeError):
        raise OperatorError(f"{path} is damaged; restore or delete it") from None


def settings_of(postfix: Postfix, current: Files, wanted: Files) -> Settings:
    """The settings that `wanted` would give, tried on a copy."""
    with tempfile.TemporaryDirectory() as directory:
        for name in _FILES:
            shutil.copy2(postfix.config_dir / name, directory)
        copy = Postfix(Path(directory))
        _edit(copy, current, wanted)
        return copy.settings("-o", f"config_directory={postfix.config_dir}")


def difference(current: Files, wanted: Files) -> list[str]:
    """The change, in the style of a diff. Empty if there is none."""
    main = [
        f"{sign} {name} = {side.main[name]}".rstrip()
        for name in _changed(current.main, wanted.main)
        for sign, side in (("-", current), ("+", wanted))
        if name in side.main
    ]
    old, new = _by_key(current), _by_key(wanted)
    master = [
        f"{sign} {line}"
        for key in _changed(old, new)
        for sign, services in (("-", old), ("+", new))
        if key in services
        for line in files.folded(services[key])
    ]
    return [*(["main.cf:", *main] if main else []), *(["master.cf:", *master] if master else [])]


def apply(postfix: Postfix, current: Files, wanted: Files, record: SetupRecord | None) -> Reload:
    record_path = postfix.config_dir / RECORD_FILE
    paths = [*(postfix.config_dir / name for name in _FILES), record_path]
    saved = {path: path.read_bytes() for path in paths if path.exists()}
    try:
        if record:
            record_path.write_text(
                json.dumps({"version": RECORD_VERSION, **asdict(record)}, indent=1)
            )
            record_path.chmod(0o644)
        _edit(postfix, current, wanted)
        postfix.settings()  # fails if Postfix cannot read the result
        outcome = postfix.reload()
        if not record:
            record_path.unlink(missing_ok=True)
    except BaseException as error:
        record_path.unlink(missing_ok=True)
        for path, content in saved.items():
            if not path.exists() or path.read_bytes() != content:
                path.write_bytes(content)
        if isinstance(error, OperatorError | OSError):
            raise OperatorError(f"{error}; main.cf and master.cf are as they were") from None
        raise
    return outcome


def _edit(postfix: Postfix, current: Files, wanted: Files) -> None:
    """In an order that never leaves one file naming what the other lacks."""
    old, new = _by_key(current), _by_key(wanted)
    parameters, keys = _changed(current.main, wanted.main), _changed(old, new)
    main_cf, master_cf = (postfix.config_dir / name for name in _FILES)

    def edit_main(changes: Mapping[str, str | None]) -> None:
        if changes:
            files.write(main_cf, files.with_parameters(files.read(main_cf), changes))

    def edit_master(changes: Mapping[str, Service | None]) -> None:
        if changes:
            text = files.read(master_cf)
            for key, service in changes.items():
                by_line = key in old and service and _by_one_line(text, old[key], service)
                text = by_line or files.with_services(text, {key: service})
            files.write(master_cf, text)

    edit_master({key: new[key] for key in keys if key not in old})
    edit_main({name: wanted.main[name] for name in parameters if name in wanted.main})
    edit_master({key: new[key] for key in keys if key in old and key in new})
    edit_main({name: None for name in parameters if name not in wanted.main})
    edit_master({key: None for key in keys if key not in new})


def _by_one_line(master_cf: str, old: Service, new: Service) -> str | None:
    """Adds or drops a last option as a line of its own, so that the entry keeps its layout."""
    shorter, longer = sorted((old.arguments, new.arguments), key=len)
    if longer[:-2] != shorter:
        return None
    line, lines = f"  {' '.join(longer[-2:])}\n", master_cf.splitlines(keepends=True)
    for index, here in enumerate(lines):
        instead = [here, line] if longer == new.arguments else [] if here == line else [here]
        if new in files.services(text := "".join([*lines[:index], *instead, *lines[index + 1 :]])):
            return text
    return None


def _by_key(content: Files) -> dict[str, Service]:
    return {service.key: service for service in content.services}


def _changed(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]
