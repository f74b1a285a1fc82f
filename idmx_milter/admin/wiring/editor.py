"""Applies a wiring to a Postfix instance through postconf(1), all of it or none."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from idmx_milter.admin.wiring import edits
from idmx_milter.admin.wiring.edits import Files, SetupRecord
from idmx_milter.config.model import Config
from idmx_milter.postfix import names
from idmx_milter.postfix.instance import Postfix, Reload
from idmx_milter.postfix.settings import Settings
from idmx_milter.postfix.syntax import Service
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
        return names.is_our_table(self.current.main.get("transport_maps", ""))


def plan(postfix: Postfix, config: Config) -> Plan:
    """Takes our wiring out and puts it in again, so any starting point gives the same result."""
    current, record = read_files(postfix), read_record(postfix)
    unwired = edits.unwire(current, record)
    settings = settings_of(postfix, current, unwired)
    wired = edits.wire(unwired, settings, config)
    kept = edits.with_added_options(wired, current, record)
    return Plan(current, kept, settings, edits.record_of(unwired, wired))


def read_files(postfix: Postfix) -> Files:
    postfix.require_configuration()
    main = postfix.parameters("-n")
    main.pop("config_directory", None)  # postconf adds it
    return Files(main, postfix.services())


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
        f"{sign} {name} = {files.main[name]}".rstrip()
        for name in _changed(current.main, wanted.main)
        for sign, files in (("-", current), ("+", wanted))
        if name in files.main
    ]
    old, new = _by_key(current), _by_key(wanted)
    master = [
        f"{sign} {line}"
        for key in _changed(old, new)
        for sign, services in (("-", old), ("+", new))
        if key in services
        for line in _folded(services[key])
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
        if difference(read_files(postfix), wanted):
            raise OperatorError("postconf did not store the settings as given")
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
    steps = [
        ("-M", [f"{key}={new[key]}" for key in keys if key not in old]),
        ("-e", [f"{name}={wanted.main[name]}" for name in parameters if name in wanted.main]),
        ("-M", [f"{key}={new[key]}" for key in keys if key in old and key in new]),
        ("-X", [name for name in parameters if name not in wanted.main]),
        ("-MX", [key for key in keys if key not in new]),
    ]
    for option, arguments in steps:
        if arguments:
            postfix.run("postconf", option, *arguments)
            _mark_complete(postfix.config_dir / "main.cf")


def _mark_complete(main_cf: Path) -> None:
    """Postfix's programs wait until main.cf is two seconds old, lest it be half written."""
    settled = min(main_cf.stat().st_mtime, time.time() - 2)
    os.utime(main_cf, (settled, settled))


def _by_key(files: Files) -> dict[str, Service]:
    return {service.key: service for service in files.services}


def _changed(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]


def _folded(service: Service) -> Iterator[str]:
    first, *options = str(service).split(" -o ")
    yield first
    yield from (f"    -o {option}" for option in options)
