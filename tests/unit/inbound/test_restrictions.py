import pytest

from idmx_milter.inbound.inject.restrictions import for_trusted
from idmx_milter.postfix.settings.values import Settings

LIST = "smtpd_client_restrictions"


@pytest.mark.parametrize(
    ("written", "left"),
    [
        ("REJECT_RBL_CLIENT bl.test=127.0.0.[2..11],reject", "reject"),
        ("warn_if_reject reject_unknown_client_hostname reject", "reject"),
        ("reject_rhsbl_helo a.test reject_rhsbl_sender b.test", "reject_rhsbl_sender b.test"),
        ("sleep 5 reject_invalid_hostname reject_non_fqdn_sender", "reject_non_fqdn_sender"),
        ("check_policy_service { inet:localhost:1, timeout=1s } reject", "reject"),
        ("check_policy_service inet:localhost:10", "check_policy_service inet:localhost:10"),
    ],
)
def test_only_what_judges_the_host_is_left_out(written, left):
    lists = for_trusted(Settings({LIST: written}, ()), ["check_policy_service INET:localhost:1"])
    assert " ".join(map(str, lists[LIST])) == left


@pytest.mark.parametrize(
    ("written", "start"),
    [
        ("hash:/etc/Clients", "check_client_access pipemap:{hash:/etc/Clients,regexp:"),
        ("check_helo_mx_access cidr:/a", "check_helo_mx_access pipemap:{cidr:/a,regexp:"),
    ],
)
def test_the_results_of_a_host_table_are_rewritten(written, start):
    [rule] = for_trusted(Settings({LIST: written}, ()), [])[LIST]
    assert str(rule).startswith(start)
