import pytest

from tests.lab.client import Sender


@pytest.fixture(scope="module")
def sender(lab):
    return Sender(lab, "a.test")
