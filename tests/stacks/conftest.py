"""A test that takes `plain` or `stack` runs once for each profile, or for those that it marks:

    @pytest.mark.profiles("mailcow")
    @pytest.mark.profiles(where=lambda profile: profile.has_srs)

The servers are shared, so a test adds addresses of its own and undoes any other change.
"""

import functools

import pytest

from tests.lab.stacks import PROFILES, StackLab


def pytest_configure(config):
    config.addinivalue_line("markers", "profiles(*names, where): the stacks that a test runs on")


def pytest_generate_tests(metafunc):
    if "profile" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("profiles") or pytest.mark.profiles.mark
        where = mark.kwargs.get("where", lambda profile: True)
        names = [name for name in mark.args or PROFILES if where(PROFILES[name])]
        cases = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
        metafunc.parametrize("profile", cases)


@pytest.fixture(scope="session")
def lab():
    with StackLab() as lab:
        yield lab


@pytest.fixture(scope="session")
def servers(lab):
    @functools.cache
    def server(profile, with_product):
        stack = lab.stack(profile, f"{profile}.test" if with_product else f"plain-{profile}.test")
        if with_product:
            stack.switch_on(sends=True, receives=True)
        return stack

    return server


@pytest.fixture
def plain(servers, profile):
    """The stack without the product."""
    return servers(profile, False)


@pytest.fixture
def stack(servers, profile):
    """The stack, sending and receiving IDMX with default settings."""
    return servers(profile, True)
