"""The settings reference is current, complete and true."""

import runpy
from pathlib import Path

import pytest

from idmx_milter.config.table import Table

REFERENCE = runpy.run_path(str(Path(__file__).parents[3] / "packaging/settings.py"))


def config_text(wanted):
    """Every table, with the settings that are `wanted`."""
    lines = []
    for table in REFERENCE["TABLES"]:
        lines += [f"[{table['name'].replace('DOMAIN', 'example.org')}]"] if table["name"] else []
        keys = ((name, key) for name, key in table["keys"].items() if wanted(key))
        lines += [f"{name} = {key.get('default') or key['example']}" for name, key in keys]
    return "\n".join(lines)


def is_required(key):
    return key.get("absent", "").startswith("required")


@pytest.mark.parametrize("path", REFERENCE["generated"](), ids=lambda path: path.name)
def test_what_is_generated_is_current(path):
    assert path.read_text() == REFERENCE["generated"]()[path], "run 'make settings'"


def test_it_has_every_setting_and_no_other(load, monkeypatch):
    load(config_text(lambda key: True))
    known = {}
    monkeypatch.setattr(Table, "finish", lambda table: known.update({table._name: table._known}))
    load(config_text(is_required))
    described = {
        table["name"].replace("DOMAIN", "example.org"): table for table in REFERENCE["TABLES"]
    }
    known[""] = set(known[""]) - {name.partition(".")[0] for name in described}
    assert {name: set(keys) for name, keys in known.items()} == {
        name: set(table["keys"]) for name, table in described.items()
    }


def test_the_defaults_that_it_names_are_the_real_ones(load):
    spelt_out = config_text(lambda key: is_required(key) or "default" in key)
    assert load(spelt_out) == load(config_text(is_required))
