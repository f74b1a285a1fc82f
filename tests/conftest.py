import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.lab import Lab

VECTORS = Path(__file__).parents[2] / "shared" / "vectors"
# These start first, so that others use the processors meanwhile.
MOSTLY_WAITING = {
    "test_long_waits.py",
    "test_lost_wiring.py",
    "test_without_us.py",
}

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="module")
def lab():
    """One lab for a module's tests. Each test uses domains or tags of its own."""
    with Lab() as lab:
        yield lab


@pytest.fixture(scope="session")
def vector():
    """Reads one of the draft's test vectors."""
    if not VECTORS.is_dir():
        pytest.skip("the IDMX test vectors are not beside the checkout, in ../shared/vectors")

    def read(name):
        content = (VECTORS / name).read_bytes()
        return json.loads(content) if name.endswith(".json") else content

    return read


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed and Lab.current:
        report.sections.extend(Lab.current.logs())
    return report


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in MOSTLY_WAITING)
