import pytest

from idmx_milter.postfix.direct.vouching import plain_name, vouched
from idmx_milter.postfix.settings.values import Settings

SETTINGS = Settings({"queue_directory": "/var/spool/postfix", "spam": "inet:rspamd:9900"}, ())


@pytest.mark.parametrize(
    ("in_main_cf", "typed", "matches"),
    [
        ("inet:localhost:11332", " INET:127.0.0.1:11332 ", True),
        ("inet:[127.0.0.1]:11332", "localhost:11332", True),
        ("{ inet:rspamd:9900, default_action=accept }", "inet:rspamd:9900", True),
        ("inet:rspamd:9900", "${spam}", True),
        ("inet:rspamd:9900", "unix:a, inet:rspamd:9900", True),
        ("unix:private/policy", "check_policy_service unix:private/policy", True),
        ("local:/rspamd/sock", "unix:/var/spool/postfix/rspamd/sock", True),
        ("proxy:mysql:/etc/postfix/a.cf", "mysql:/etc/postfix/a.cf", True),
        ("hash:/etc/postfix/access", "/etc/postfix/access", True),
        ("inet:localhost:11332", "inet:localhost:1133", False),
        ("inet:other:11332", "inet:localhost:11332", False),
        ("socketmap:inet:podop:1:rate", "socketmap:inet:podop:1:access", False),
        ("hash:/etc/postfix/access", "hash:/etc/postfix/Access", False),
    ],
)
def test_an_entry_matches_as_people_type_it(in_main_cf, typed, matches):
    assert (plain_name(in_main_cf, SETTINGS) in vouched([typed], SETTINGS)) == matches
