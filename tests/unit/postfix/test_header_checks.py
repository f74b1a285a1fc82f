import pytest

from idmx_milter.postfix.direct.header_checks import spares_received


@pytest.mark.parametrize(
    ("rule", "spares"),
    [
        ("", True),
        ("/^User-Agent:/ IGNORE", True),
        (r"/^\s*X-/ strip", True),
        ("/^Received-SPF:/ REPLACE X-Spf: hidden", True),
        ("/^Received:.*spam/ REJECT no", True),
        ("/^Received:/ IGNORE", False),
        ("/^rec/ IGNORE", False),
        ("/^Rx?eceived/ IGNORE", False),
        ("/^X*Received/ IGNORE", False),
        ("/^X-Mailer|Received/ IGNORE", False),
        ("!/^From:/ IGNORE", False),
        ("/127.0.0.1/ IGNORE", False),
        ("/^Received: (.*)/ $1", False),
    ],
)
def test_a_table_spares_received_only_if_its_rules_plainly_say_so(tmp_path, rule, spares):
    (tmp_path / "checks").write_text(f"# ours\n{rule}\n")
    assert spares_received(f"regexp:{tmp_path}/checks") == spares


def test_a_table_that_cannot_be_read_may_remove_it(tmp_path):
    assert not spares_received(f"pcre:{tmp_path}/missing")
    assert not spares_received("mysql:/etc/postfix/checks.cf")
