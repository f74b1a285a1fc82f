"""Every result that a lookup table can give, for the tables that can be read whole."""

import functools
import re
from pathlib import Path

from idmx_milter.postfix.settings.instance import Postfix, PostfixError
from idmx_milter.postfix.settings.syntax import members, split_list, table_type, unbrace
from idmx_milter.runtime.stamps import Stamps, stamps_of

_PATTERN = r"[!\s]*([^\w\s\\!])(?:\\.|(?!\{0})[^\\])*\{0}[A-Za-z]*"
# As regexp_table(5) and cidr_table(5) have them. A regexp rule may have a second, negated pattern.
_RULES = {
    "regexp": re.compile(rf"{_PATTERN.format(1)}(?:(?=!){_PATTERN.format(2)})?\s+(.+)", re.ASCII),
    "pcre": re.compile(rf"{_PATTERN.format(1)}\s+(.+)", re.ASCII),
    "cidr": re.compile(r"[!\s]*[^!\s]\S*\s+(.+)", re.ASCII),
}
_CONDITION = re.compile(r"(?i)(?:if|endif)(?![a-z0-9])")
_INDEXED = ("hash", "btree", "lmdb", "cdb")
_INDEX_SUFFIXES = (".db", ".lmdb", ".cdb")  # Postfix 3.11 may serve one type from another's file


def results_of(table: str, postfix: Postfix) -> frozenset[str] | None:
    """None if they cannot be known. A result may hold `$1` and the like. Blocks."""
    try:
        return _results(table.removeprefix("proxy:"), postfix, stamps_of(files_of(table)))
    except (OSError, PostfixError):
        return None


def rules_of(table: str) -> list[tuple[str, str]] | None:
    """The patterns and results of a regexp or pcre table; None if they cannot be known. Blocks."""
    kind, name = table_type(table), table.removeprefix("proxy:").partition(":")[2]
    try:
        return _rules(kind, name) if kind in ("regexp", "pcre") else None
    except OSError:
        return None


def action_of(result: str) -> str:
    return re.split(r"[ \t]", result, maxsplit=1)[0].upper()


def files_of(table: str) -> list[Path]:
    """Those that decide the results. In a pipemap, the last table gives them."""
    kind, _, name = members(table)[-1].partition(":")
    suffixes = _INDEX_SUFFIXES if kind in _INDEXED else ("",)
    return [Path(name + suffix) for suffix in suffixes if name.startswith("/")]


@functools.lru_cache(256)
def _results(table: str, postfix: Postfix, _stamps: Stamps) -> frozenset[str] | None:
    kind, name = table_type(table), table.partition(":")[2]
    inline = _inline_items(name)
    if kind == "static":
        return frozenset([unbrace(name)])
    if kind == "inline":
        return frozenset(item.partition("=")[2].strip() for item in inline)
    if kind == "pipemap" and inline:
        return results_of(inline[-1], postfix)
    if kind in _RULES:
        rules = _rules(kind, name)
        return None if rules is None else frozenset(result for _, result in rules)
    if kind in (*_INDEXED, "texthash") and name.startswith("/"):
        listing = postfix.run("postmap", "-s", table).split("\n")
        return frozenset(line.partition("\t")[2] for line in listing if line)
    return None


def _logical_lines(text: str) -> list[str]:
    """A line that starts with white space continues the one before."""
    kept = (line for line in text.split("\n") if line.strip(" \t\r\f\v")[:1] not in ("", "#"))
    return re.sub(r"\n(?=[ \t\r\f\v])", "", "\n".join(kept)).split("\n") if text else []


def _inline_items(name: str) -> list[str]:
    return [unbrace(item) for item in split_list(unbrace(name))] if name[:1] == "{" else []


def _rules(kind: str, name: str) -> list[tuple[str, str]] | None:
    if name.startswith("/"):
        lines = _logical_lines(Path(name).read_bytes().decode("latin-1"))
    elif not (lines := _inline_items(name)):
        return None
    rules = []
    for line in lines:
        if line and not _CONDITION.match(line):
            if not (rule := _RULES[kind].fullmatch(line)):
                return None
            result = rule.groups()[-1]
            rules.append((line.removesuffix(result).strip(), result.strip()))
    return rules
