import pytest

from tests.lab.scene import Scene


@pytest.fixture(scope="module")
def scene(lab):
    return Scene(lab)


@pytest.fixture(scope="module")
def host(scene):
    return scene.host


@pytest.fixture(scope="module")
def peer(scene):
    """A domain that goes over IDMX, for tests that leave it so."""
    return scene.routed_domain()


@pytest.fixture(scope="module")
def old(scene):
    """A domain that is routed to IDMX and always falls back."""
    return scene.routed_domain("old.test")


@pytest.fixture
def domain(scene):
    """For a test that may end its route. A used one could still be listed while it is withdrawn."""
    return scene.routed_domain()
