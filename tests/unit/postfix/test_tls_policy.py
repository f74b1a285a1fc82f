import pytest

from idmx_milter.postfix.routing.tls_policy import demand_of
from idmx_milter.postfix.settings.values import Settings

DEFAULTS = {
    "smtp_tls_verify_cert_match": "hostname",
    "smtp_tls_secure_cert_match": "nexthop, dot-nexthop",
}
ENDPOINTS = {
    "inside": ("idmx.bank.test", False),
    "provider": ("in.provider.test", False),
    "signed": ("other.test", True),
}
ALL = "inside provider signed"
PER_SITE = {"smtp_tls_per_site": "lmdb:/sites"}


@pytest.mark.parametrize(
    ("policy", "main", "accepted"),
    [
        *((level, {}, ALL) for level in ("none", "may", "encrypt protocols=>=TLSv1.2", "DANE")),
        (None, {}, ALL),
        (None, {"smtp_tls_security_level": "dane"}, ALL),
        ("may", {"smtp_tls_security_level": "secure"}, ALL),
        ("verify", {}, "inside signed"),
        ("Secure", {}, "inside signed"),
        (None, {"smtp_enforce_tls": "yes"}, "inside signed"),
        (None, PER_SITE, "inside signed"),
        (None, PER_SITE | {"smtp_tls_security_level": "May"}, "inside signed"),
        (None, PER_SITE | {"smtp_tls_security_level": "dane-only"}, "signed"),
        (None, PER_SITE | {"smtp_tls_policy_maps": "lmdb:/policies"}, ALL),
        ("secure match=.provider.test", {}, "provider signed"),
        (
            "secure match=mx.provider.test:IN.provider.test servername=hostname",
            {},
            "provider signed",
        ),
        ("secure, { match = provider.test }, match=bank.test", {}, "signed"),
        ("secure match=nexthop", {}, "signed"),
        ("verify match=hostname", {}, ALL),
        ("secure", {"smtp_tls_secure_cert_match": ".provider.test"}, "provider signed"),
        ("dane-only", {}, "signed"),
        ("fingerprint match=AB:CD", {}, ""),
        ("secure tafile=/etc/bank.pem", {}, ""),
        ("secure", {"smtp_tls_trust_anchor_file": "/etc/bank.pem"}, ""),
        ("misspelt", {}, ""),
    ],
)
def test_which_endpoints_meet_a_policy(policy, main, accepted):
    demand = demand_of(policy, Settings(DEFAULTS | main, ()))
    passing = [
        name
        for name, (target, validated) in ENDPOINTS.items()
        if demand is None or demand.accepts(target, "bank.test", validated)
    ]
    assert passing == accepted.split()
