"""idmx-in is a copy of the listener that strangers reach."""

import pytest

from idmx_milter.inbound.inject.copies import LEAST_SIZE_LIMIT, copies_of_port_25
from idmx_milter.inbound.inject.port_25 import public_listeners
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import Settings

CLOSED = "-o smtpd_client_restrictions=permit_mynetworks,reject"


def listeners(*entries):
    parts = (entry.partition(" ") for entry in entries)
    return tuple(Service.parse(f"{name} inet n - y - - smtpd {rest}") for name, _, rest in parts)


@pytest.mark.parametrize(
    ("entries", "chosen"),
    [
        (["10.0.0.5:25", "203.0.113.5:25"], ["203.0.113.5:25"]),
        (["[fd00::5]:25", "0.0.0.0:25"], ["0.0.0.0:25"]),
        ([f"203.0.113.5:25 {CLOSED}", "10.0.0.5:25"], ["10.0.0.5:25"]),
        (["localhost:25", f"203.0.113.5:25 {CLOSED}"], ["203.0.113.5:25"]),
        (["203.0.113.5:25", "mx.example.org:25"], ["203.0.113.5:25", "mx.example.org:25"]),
    ],
)
def test_the_most_public_listener_is_chosen(entries, chosen):
    assert [s.name for s in public_listeners(Settings({}, listeners(*entries)))] == chosen


@pytest.mark.parametrize(("own", "copied"), [(10240000, LEAST_SIZE_LIMIT), (0, 0), (10**8, 10**8)])
def test_the_copy_has_room_for_idmx(own, copied):
    services = listeners(f"25 -o message_size_limit={own}")
    [copy] = copies_of_port_25(services, Settings({}, services), ())
    assert copy.options["message_size_limit"] == str(copied)


def test_a_listener_that_main_cf_closes_to_strangers_is_not_copied():
    services = listeners("203.0.113.5:25", "203.0.113.6:25 -o smtpd_client_restrictions=")
    settings = Settings({"smtpd_client_restrictions": "permit_mynetworks, reject"}, services)
    assert "smtpd_client_restrictions" in copies_of_port_25(services, settings, ())[0].options
