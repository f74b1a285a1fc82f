import contextlib

import pytest

from tests.lab.client import Connection, Sender


@pytest.fixture(scope="module")
def sender(lab):
    return Sender(lab, "a.test")


@pytest.fixture
def limit(host):
    """Changes settings of the module's host for one test."""
    changed = {}

    def change(**limits):
        changed.update(limits)
        assert host.configure(inbound=limits)

    yield change
    assert host.configure(inbound=dict.fromkeys(changed))


@pytest.fixture
def stranger(lab):
    """A new domain and a new address. Gives the domain and a connection from that address."""
    with contextlib.ExitStack() as links:

        def connect(host):
            source = lab.new_address()
            signer = Sender(lab, f"s{source.replace('.', '-')}.test")
            return signer, links.enter_context(Connection(lab, host, source))

        yield connect
