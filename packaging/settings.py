"""Writes the settings reference in its three forms, from settings.toml."""

import re
import textwrap
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
Table = dict[str, Any]
TABLES: list[Table] = tomllib.loads((ROOT / "packaging/settings.toml").read_text())["table"]

_START = "<!-- From packaging/settings.toml, by `make settings`. -->\n"
_END = "<!-- End of the generated tables. -->\n"
_MAN_HEAD = r""".\" From packaging/settings.toml, by "make settings".
.TH POSTFIX\-IDMX.CONF 5 "" "postfix\-idmx"
.SH NAME
postfix\-idmx.conf \- the configuration of IDMX for Postfix
.SH SYNOPSIS
.I /etc/postfix\-idmx/config.toml
.SH DESCRIPTION
A TOML file, which
.B postfix\-idmx setup
writes if there is none.
After a change, run setup again and then
.BR "postfix\-idmx doctor" .
An unknown key or a bad value stops a daemon from starting;
one that is reloading keeps its old settings.
Changes to state_dir, [postfix] and [metrics] need a restart.
.PP
Values shown are the defaults.
A duration is text such as "30s", "2h" or "7d".
A relative path starts at the directory of this file."""
_MAN_FOOT = r""".SH "SEE ALSO"
.BR postfix\-idmx (8),
.I /usr/share/doc/postfix\-idmx/examples/config.example.toml"""
_EXAMPLE_HEAD = """\
# postfix-idmx. Commented values are defaults or examples; postfix-idmx.conf(5) has all settings.
# After a change, run "postfix-idmx setup" and then "postfix-idmx doctor"."""


def _markdown() -> Iterator[str]:
    for table in TABLES:
        yield f"### `[{table['name']}]`\n" if table["name"] else "### Before the first table\n"
        if "text" in table:
            yield textwrap.fill(table["text"], 100, break_on_hyphens=False) + "\n"
        yield "| Key | Default | Meaning |\n|---|---|---|"
        for name, key in table["keys"].items():
            default = f"`{key['default']}`" if "default" in key else key.get("absent", "none")
            see = f" See {key['see']}." if "see" in key else ""
            yield f"| `{name}` | {default} | {key['text']}{see} |"
        yield ""


def _roff(text: str) -> str:
    return re.sub("`(.*?)`", r"\\fI\1\\fR", text.replace("-", r"\-"))


def _man_page() -> Iterator[str]:
    yield _MAN_HEAD
    for table in TABLES:
        if table["name"]:
            yield f".SS [{table['name']}]"
        if "text" in table:
            yield _roff(table["text"]).replace(". ", ".\n")
        for name, key in table["keys"].items():
            absent = f" ({key['absent']})" if "absent" in key else ""
            yield ".TP"
            yield _roff(rf"\fB{name}\fR" + (f" = {key['default']}" if "default" in key else absent))
            yield _roff(key["text"]).replace(". ", ".\n")
    yield _MAN_FOOT


def _comment(text: str) -> str:
    plain = re.sub(r"`(postfix-idmx [^`]*)`", r'"\1"', text).replace("`", "")
    return textwrap.fill(
        plain, 96, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False
    )


def _example() -> Iterator[str]:
    yield _EXAMPLE_HEAD
    for table in TABLES:
        if not (keys := {name: key for name, key in table["keys"].items() if key.get("common")}):
            continue
        yield ""
        if "text" in table:
            yield _comment(table["text"])
        if table["name"]:
            yield f"{'#' if table.get('optional') else ''}[{table['name']}]"
        for name, key in keys.items():
            yield _comment(re.split(r"(?<=\.) ", key["text"])[0])
            yield f"#{name} = {key.get('default') or key['example']}"
    # Last, because `setup` and `key new` append their tables.
    yield ""
    yield from (_comment(table["text"]) for table in TABLES if table["name"].startswith("signing"))


def generated() -> dict[Path, str]:
    page = ROOT / "docs/configuration.md"
    before, rest = page.read_text().split(_START)
    tables = "".join(f"{line}\n" for line in _markdown())
    return {
        page: f"{before}{_START}\n{tables}{_END}{rest.split(_END)[1]}",
        ROOT / "packaging/postfix-idmx.conf.5": "\n".join(_man_page()) + "\n",
        ROOT / "idmx_milter/config.example.toml": "\n".join(_example()) + "\n",
    }


if __name__ == "__main__":
    for path, content in generated().items():
        path.write_text(content)
