import itertools

import pytest

_numbers = itertools.count()


@pytest.fixture(scope="module")
def mx(lab):
    """Takes whatever goes by SMTP."""
    return lab.host("mx.test", catch_all=True)


@pytest.fixture(scope="module")
def sender(lab):
    return lab.host("a.test", sends=True)


@pytest.fixture(params=["milter", "transport"])
def way_out(request, sender):
    direct = "auto" if request.param == "milter" else "off"
    if sender.config["outbound"].get("direct") != direct:
        sender.configure(outbound={"direct": direct})
    return request.param


@pytest.fixture
def routed(lab, sender, mx):
    """Makes a scripted receiver in a new domain that `sender` routes to IDMX."""

    def make(*answers, **options):
        receiver = lab.receiver(f"r{next(_numbers)}.test", *answers, mx=mx, **options)
        sender.cli("discover", receiver.domain)
        return receiver

    return make
