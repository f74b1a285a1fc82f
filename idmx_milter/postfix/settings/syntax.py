"""The little of main.cf and master.cf syntax that `postconf` leaves to its caller."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path

_COMPOUND_TYPES = ("pipemap", "unionmap")
_TIME_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def split_list(value: str, separators: str = ", \t\r\n") -> list[str]:
    """Items separated by commas or white space. Text in braces stays together."""
    items, start, depth = [], 0, 0
    for position, character in enumerate(value):
        depth += (character == "{") - (character == "}")
        if character in separators and depth <= 0:
            items.append(value[start:position])
            start = position + 1
    return [item for item in (*items, value[start:]) if item]


def appended(items: str, item: str) -> str:
    separator = ", " if " " in items else ","  # an override without braces cannot hold a space
    return f"{items}{separator}{item}" if items else item


def unbrace(item: str) -> str:
    return item[1:-1].strip() if item.startswith("{") and item.endswith("}") else item


def reference_to(parameter: str) -> re.Pattern[str]:
    """Matches `$name`, `${name}` and `$(name)`."""
    return re.compile(rf"\$(?:{parameter}\b|\{{{parameter}\}}|\({parameter}\))")


def referenced_name(item: str) -> str | None:
    """The parameter's name, if the item is one reference and nothing else."""
    found = reference_to(r"(\w+)").fullmatch(item)
    return found[found.lastindex or 0] if found else None


def seconds(value: str, default_unit: str) -> int:
    number = value.rstrip("".join(_TIME_UNITS))
    return int(number) * _TIME_UNITS[value[len(number) :] or default_unit]


@dataclass(frozen=True)
class Service:
    """One entry of master.cf."""

    fields: tuple[str, ...]  # name, type, private, unprivileged, chroot, wakeup, limit, command
    arguments: tuple[str, ...] = ()

    @classmethod
    def parse(cls, line: str) -> "Service":
        """Raises ValueError. Each override becomes the two words `-o` and `name=value`."""
        words = split_list(line, " \t")
        if len(words) < 8:
            raise ValueError(f"the entry '{line}' has too few fields")
        arguments, rest = [], words[8:]
        while rest and rest[0].startswith("-") and rest[0] != "--":
            flags, is_override, setting = rest.pop(0).partition("o")
            if flags != "-":
                arguments.append(flags)
            if is_override and (setting or rest):
                name, _, value = unbrace(setting or rest.pop(0)).partition("=")
                arguments += ["-o", _option(name.strip(), value.strip())]
        return cls(tuple(words[:8]), (*arguments, *rest))

    def __str__(self) -> str:
        return " ".join(self.fields + self.arguments)

    @property
    def name(self) -> str:
        return self.fields[0]

    @property
    def key(self) -> str:
        """As `postconf -M` names the entry."""
        return f"{self.fields[0]}/{self.fields[1]}"

    @property
    def command(self) -> str:
        return self.fields[7]

    @cached_property
    def options(self) -> dict[str, str]:
        """The `-o` overrides."""
        pairs = (unbrace(self.arguments[index]).partition("=") for index in self._option_indexes())
        return {name.strip(): value.strip() for name, _, value in pairs}

    def with_options(self, options: dict[str, str]) -> "Service":
        """Changes overrides where they stand, and appends the new ones."""
        arguments, new = list(self.arguments), dict(options)
        for index in self._option_indexes():
            name = unbrace(arguments[index]).partition("=")[0].strip()
            if name in options:
                arguments[index] = _option(name, options[name])
                new.pop(name, None)
        for name, value in new.items():
            arguments += ["-o", _option(name, value)]
        return replace(self, arguments=tuple(arguments))

    def without_option(self, name: str) -> "Service":
        arguments = list(self.arguments)
        for index in reversed(self._option_indexes()):
            if unbrace(arguments[index]).partition("=")[0].strip() == name:
                del arguments[index - 1 : index + 1]
        return replace(self, arguments=tuple(arguments))

    def _option_indexes(self) -> list[int]:
        """A later `-o` belongs to the command that a pipe or spawn service runs."""
        indexes, index = [], 0
        while index < len(self.arguments) - 1 and re.match("-[^-]", self.arguments[index]):
            if self.arguments[index] == "-o":
                indexes.append(index := index + 1)
            index += 1
        return indexes


def _option(name: str, value: str) -> str:
    return f"{{{name}={value}}}" if re.search(r"\s", value) else f"{name}={value}"


def with_files_read(entries: list[str]) -> list[str]:
    """A match list, with each `/file/name` replaced by its content. Raises OSError.

    A `#` ends the list.
    """
    expanded = []
    for entry in takewhile(lambda entry: not entry.startswith("#"), entries):
        if entry.startswith("/"):
            text = Path(entry).read_text(errors="replace")
            expanded += with_files_read(split_list(re.sub(r"(?m)(^|\s)#.*", " ", text)))
        else:
            expanded.append(entry)
    return expanded


def members(table: str) -> list[str]:
    """The plain tables that make up this one: more than itself for a pipemap or unionmap."""
    kind, _, name = table.removeprefix("proxy:").partition(":")
    if kind not in _COMPOUND_TYPES:
        return [f"{kind}:{name}"]
    return [plain for member in split_list(unbrace(name)) for plain in members(member)]


def without_proxy(table: str) -> str:
    kind, _, name = table.removeprefix("proxy:").partition(":")
    if kind in _COMPOUND_TYPES:
        name = f"{{{','.join(map(without_proxy, split_list(unbrace(name))))}}}"
    return f"{kind}:{name}"


def table_type(table: str) -> str:
    return table.removeprefix("proxy:").partition(":")[0]


def is_table(entry: str) -> bool:
    """`type:name`, as opposed to a name or an address."""
    return bool(re.match(r"[a-z][a-z0-9_]*:", entry))
