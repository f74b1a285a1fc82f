"""Which actions a table can give. Where they are not certain, they must be unknown."""

from pathlib import Path

import pytest

from idmx_milter.postfix.direct.table_results import action_of, results_of
from idmx_milter.postfix.settings.instance import Postfix


def actions(table):
    results = results_of(table, Postfix(Path("/nowhere")))
    return results if results is None else set(map(action_of, results))


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("pcre", "", set()),
        ("pcre", "# /x/ HOLD\n\n   # indented\n", set()),
        ("pcre", r"/^\s*Received:[^\n]*(.*)/   REPLACE Received: x$1", {"REPLACE"}),
        ("pcre", "/a/i ignore\r\n/b/\r\n# why\r\n\r\n\thold it\r\n", {"IGNORE", "HOLD"}),
        ("pcre", "IF !/a/\n!/b/ BCC x@y\nendif\n", {"BCC"}),
        ("pcre", r"/a\/ IGNORE / HOLD", {"HOLD"}),
        ("pcre", r"/a\\/ HOLD / IGNORE", {"HOLD"}),
        ("pcre", "~/ IGNORE ~ FILTER smtp:", {"FILTER"}),
        ("pcre", "/^X-Do: (.*)/ $1", {"$1"}),
        ("pcre", "/Gr\xfc\xdfe/ REJECT", {"REJECT"}),
        ("pcre", "/unclosed HOLD", None),
        ("regexp", "/a/!/ IGNORE / HOLD", {"HOLD"}),
        ("cidr", "192.0.2.0/24 OK\n!10.0.0.0/8 HOLD", {"OK", "HOLD"}),
    ],
)
def test_a_file(tmp_path, kind, text, expected):
    (file := tmp_path / "table").write_bytes(text.encode("latin-1"))
    assert actions(f"{kind}:{file}") == expected


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("static:HOLD", {"HOLD"}),
        ("inline:{a=OK, { b = REDIRECT x@y }}", {"OK", "REDIRECT"}),
        ("regexp:{{/a{1,2}/ IGNORE}, {/b/ WARN}}", {"IGNORE", "WARN"}),
        ("pipemap:{mysql:/x.cf, static:{PREPEND X-Mark: yes}}", {"PREPEND"}),
        ("pipemap:{static:OK, proxy:mysql:/x.cf}", None),
        ("unionmap:{static:OK}", None),
        ("socketmap:unix:/x:y", None),
        ("pcre:/no/such/file", None),
    ],
)
def test_other_tables(table, expected):
    assert actions(table) == expected
