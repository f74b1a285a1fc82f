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


@pytest.fixture
def rewired(host):
    """Changes Postfix for one test: `postconf -P` overrides, and main.cf by keyword."""
    files = [host.config_dir / name for name in ("main.cf", "master.cf", "idmx-setup.json")]
    before = [file.read_bytes() for file in files]

    def change(*overrides, setup=False, **main):
        if overrides:
            host.postconf("-P", *overrides)
        if main:
            host.postconf(**main)
        if setup:
            host.cli("setup")
        host.reload_postfix()

    yield change
    for file, content in zip(files, before, strict=True):
        (whole := file.with_suffix(".restored")).write_bytes(content)
        whole.replace(file)
    host._age_main_cf()
    host.reload_postfix()
