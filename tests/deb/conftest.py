import pytest

from tests.deb.machine import built_package
from tests.deb.scene import new_machine, new_peer


@pytest.fixture(scope="module")
def peer(lab):
    return new_peer(lab)


@pytest.fixture(scope="module")
def machine(lab, peer):
    machine = new_machine(lab)
    machine.give(built_package())
    return machine


@pytest.fixture
def journal_after_a_failure(request, machine):
    failures = request.session.testsfailed
    yield
    if request.session.testsfailed > failures:
        print(machine.sh("journalctl -n 40 | cut -d' ' -f 3,5-; mailq", check=False))
