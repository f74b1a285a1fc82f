"""pyspf, with our dnspython, against a real name server."""

import asyncio

import dns.resolver
import pytest

from idmx_milter.net.spf import spf_result

pytestmark = pytest.mark.filterwarnings("ignore:please use dns.resolver.resolve")


@pytest.fixture(scope="module", autouse=True)
def records(lab):
    dns.resolver.reset_default_resolver()  # it keeps the resolv.conf that it first read
    for name, kind, value in (
        ("strict.test", "TXT", '"v=spf1 mx inc" "lude:six.test -all"'),
        ("strict.test", "MX", "10 mx.strict.test."),
        ("mx.strict.test", "A", "192.0.2.1"),
        ("six.test", "TXT", '"v=spf1 ip6:2001:db8::/64 ~all"'),
        ("faulty.test", "TXT", '"v=spf1 ip4:nonsense -all"'),
    ):
        lab.dns.set(name, kind, value, publish=False)
    lab.dns.publish()


@pytest.mark.parametrize(
    ("address", "domain", "result"),
    [
        ("192.0.2.1", "strict.test", "pass"),
        ("2001:db8::1", "strict.test", "pass"),
        ("192.0.2.2", "strict.test", "fail"),
        ("192.0.2.1", "six.test", "softfail"),
        ("192.0.2.1", "silent.test", "none"),
        ("192.0.2.1", "faulty.test", "permerror"),
        ("192.0.2.1", "x.servfail.test", "temperror"),
    ],
)
def test_results(address, domain, result):
    assert asyncio.run(spf_result(address, domain)) == result
