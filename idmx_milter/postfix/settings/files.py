"""The text of main.cf and master.cf.

postconf(1) will not do for this. It misreads `-oname=value`, hides parameters that nothing uses,
merges entries of one name, and on editing replaces links and joins a last line that has no end.
"""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import port_of

# A logical line goes on over indented lines, whatever comments and empty lines lie between.
_LOGICAL_LINE = re.compile(r"(?ma)^[^\s#].*(?:(?:\n[^\S\n]*(?:#.*)?)*?\n[^\S\n]+[^\s#].*)*\n?")
_COMMENT = re.compile(r"(?ma)^[^\S\n]*#.*\n?")
_SPACE = re.compile(r"(?a)\s+")
_SETTLED = 2  # Postfix's programs wait until main.cf is so old, lest it be half written


def read(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape")


def write(path: Path, text: str) -> None:
    """At one stroke. A link, and the file's mode and owners, stay."""
    target = path.resolve()
    descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
            os.fsync(descriptor)
        old = target.stat()
        os.chown(name, old.st_uid, old.st_gid)
        shutil.copystat(target, name)
        os.utime(name, (time.time() - _SETTLED,) * 2)
        Path(name).replace(target)
    finally:
        Path(name).unlink(missing_ok=True)


def parameters(main_cf: str) -> dict[str, str]:
    """Unexpanded. Of two settings of one name, the last counts."""
    pairs = (_content(line).partition("=") for line in _LOGICAL_LINE.finditer(main_cf))
    return {name.strip(): value.strip(" ") for name, _, value in pairs}


def services(master_cf: str) -> tuple[Service, ...]:
    """Unexpanded. Of two entries for one socket, the last counts. Raises ValueError."""
    entries = (Service.parse(_content(line)) for line in _LOGICAL_LINE.finditer(master_cf))
    return tuple({_socket(service): service for service in entries}.values())


def with_parameters(main_cf: str, changes: Mapping[str, str | None]) -> str:
    """None removes a parameter."""
    texts = {n: None if v is None else f"{n} = {v}".rstrip(" ") for n, v in changes.items()}
    return _edited(main_cf, texts, lambda content: content.partition("=")[0].strip())


def with_services(master_cf: str, changes: Mapping[str, Service | None]) -> str:
    """By key. None removes a service."""
    texts = {key: "\n".join(folded(new)) if new else None for key, new in changes.items()}
    return _edited(master_cf, texts, lambda content: Service.parse(content).key)


def folded(service: Service) -> Iterator[str]:
    line = list(service.fields)
    for argument in service.arguments:
        if argument == "-o":
            yield " ".join(line)
            line = [" "]
        line.append(argument)
    yield " ".join(line)


def _edited(text: str, changes: Mapping[str, str | None], name_of: Callable[[str], str]) -> str:
    """Replaces the last line of each name, or appends one. Comments stay."""
    last = {name_of(_content(line)): line.start() for line in _LOGICAL_LINE.finditer(text)}

    def edit(line: re.Match[str]) -> str:
        name = name_of(_content(line))
        if name not in changes or (changes[name] and line.start() != last[name]):
            return line[0]
        return (f"{changes[name]}\n" if changes[name] else "") + "".join(_COMMENT.findall(line[0]))

    kept = _LOGICAL_LINE.sub(edit, text)
    added = "".join(f"{new}\n" for name, new in changes.items() if new and name not in last)
    return kept + ("\n" if added and kept and not kept.endswith("\n") else "") + added


def _content(line: re.Match[str]) -> str:
    return _SPACE.sub(" ", _COMMENT.sub("", line[0])).strip(" ")


def _socket(service: Service) -> object:
    """To master(8), `smtp` and `25` are one service."""
    port = port_of(service)
    return (service.name.rpartition(":")[0].strip("[]"), port) if port else service.key
