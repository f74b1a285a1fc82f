"""Prints debian/copyright for the wheels unpacked in the directory given.

It fails on a licence that is not known to fit, so that a new library is looked at first.
"""

import json
import re
import sys
from collections.abc import Iterator
from importlib.metadata import Distribution, distributions
from pathlib import Path

_TEXTS = {path.name: path for path in sorted(Path(__file__).with_name("licences").iterdir())}
_APACHE = "Apache License 2.0: see /usr/share/common-licenses/Apache-2.0."
_APACHE_TEXT = re.compile(r"Apache License\s+Version 2\.0, January 2004")

# All of these may be combined with version 3 of the GPL.
_FOR_PARTS = {*_TEXTS, "Apache-2.0", "Apache-2.0 WITH LLVM-exception"}
_FOR_LIBRARIES = _FOR_PARTS | {"BSD-2-Clause", "MIT-0", "PSF-2.0"}

# Read from the licence files, where the metadata has no SPDX expression.
_LICENCES = {
    "async-timeout": "Apache-2.0",
    "diskcache": "Apache-2.0",
    "h11": "MIT",
    "pyreqwest": "Apache-2.0",
    "uvloop": "MIT OR Apache-2.0",
}
# Compiled in, but not in the wheel's bill of materials, or there without a licence.
_UNLISTED = {
    "cffi": [{"name": "libffi", "author": "Anthony Green, Red Hat, Inc and others"}],
    "uvloop": [{"name": "libuv", "author": "libuv project contributors; Joyent, Inc."}],
}
_PART_LICENCES = {"libffi": "MIT", "libuv": "MIT", "openssl": "Apache-2.0"}

_HEAD = """\
postfix-idmx
Copyright 2026 The postfix-idmx authors

This program is free software: you may redistribute and modify it under the
terms of the GNU General Public License, version 2 or, at your option, any later
version. It comes without any warranty. See /usr/share/common-licenses/GPL-2.

Some of the libraries below are under the Apache License 2.0, which fits version
3 of the GPL and not version 2. This package as a whole is therefore distributed
under version 3 or later. See /usr/share/common-licenses/GPL-3.

The IDMX protocol is the work of The IDMX Project.

The libraries below are bundled in /usr/lib/postfix-idmx. The parts of a compiled
library are those that its bill of materials names, build tools included. Where a
part offers a choice, it is used under the Apache License 2.0 if that is offered
(see /usr/share/common-licenses/Apache-2.0), or else under a licence whose text is
at the end of this file."""


def _checked(name: str, expression: str | None, known: set[str]) -> str:
    expression = " ".join((expression or "none stated").split())
    for choice in expression.split(" AND "):
        if known.isdisjoint(choice.strip("()").split(" OR ")):
            sys.exit(f"{name}: the licence '{expression}' is new here; see {__file__}")
    return expression


def _heading(title: str) -> str:
    return f"\n\n{title}\n{'=' * len(title)}"


def _files(library: Distribution, pattern: str) -> Iterator[str]:
    for file in sorted(library.files or ()):
        if re.search(rf"\.dist-info/{pattern}", str(file)):
            yield file.read_text("utf-8")


def _parts(library: Distribution) -> Iterator[str]:
    bills = [json.loads(text)["components"] for text in _files(library, "sboms/")]
    parts = [part for bill in bills for part in bill] + _UNLISTED.get(library.name, [])
    if not parts and any(file.suffix == ".so" for file in library.files or ()):
        sys.exit(f"{library.name}: is compiled, but does not say from what; see {__file__}")
    for part in parts:
        name = part["name"]
        stated = " AND ".join(entry["expression"] for entry in part.get("licenses", ()))
        licence = _checked(name, stated or _PART_LICENCES.get(name), _FOR_PARTS)
        yield f"  {name} {part.get('version', '')}".rstrip() + f": {licence}"
        yield f"    by {part.get('author') or f'the {name} authors'}"


def _library(library: Distribution) -> Iterator[str]:
    name, metadata = library.name, library.metadata
    stated = metadata.get("License-Expression") or _LICENCES.get(name)
    yield _heading(f"{name} {library.version}: {_checked(name, stated, _FOR_LIBRARIES)}")
    if author := metadata.get("Author") or metadata.get("Author-email"):
        yield f"By {author}"
    if not (texts := list(_files(library, "(licenses/|LICEN[CS]E|NOTICE)"))):
        sys.exit(f"{name}: the wheel has no licence file")
    for text in texts:
        if apache := _APACHE_TEXT.search(text):
            text = text[: apache.start()].strip() + f"\n{_APACHE}"
        yield "\n" + text.strip("\n")
    if parts := list(_parts(library)):
        yield "\nCompiled from these parts:\n"
        yield from parts


def copyright_file(bundled: str) -> Iterator[str]:
    yield _HEAD
    for library in sorted(distributions(path=[bundled]), key=lambda each: each.name):
        yield from _library(library)
    for name, path in _TEXTS.items():
        yield _heading(f"The licence {name}")
        yield path.read_text().rstrip()


if __name__ == "__main__":
    print("\n".join(copyright_file(sys.argv[1])))
