"""Who makes way when a quota is used up."""

import contextlib
from dataclasses import dataclass

import pytest

from idmx_milter.inbound.quota import Quota
from idmx_milter.inbound.refusal import Code, Refusal


@dataclass(eq=False)
class FakeRequest:
    holders: tuple
    waiting: bool = True
    stalled: bool = False
    refusal: Refusal | None = None

    def interrupt(self, refusal):
        self.refusal = refusal


def displaced(held):
    """The places of those that make way for a newcomer, in a quota that they fill."""
    quota = Quota("room", shares=1)
    with contextlib.ExitStack() as holds:
        for request in [*held, FakeRequest(("newcomer",))]:
            holds.enter_context(quota.hold(request, 1, len(held)))
        assert quota.used == len(held)
    assert quota.used == 0
    return [place for place, request in enumerate(held) if request.refusal]


def test_the_oldest_request_of_the_largest_holder_makes_way():
    assert displaced([FakeRequest((name,)) for name in "abb"]) == [1]


def test_a_domain_counts_as_one_holder_over_all_its_addresses():
    assert displaced([FakeRequest(pair) for pair in (("a", "1"), ("b", "2"), ("b", "3"))]) == [1]


def test_a_stalled_request_makes_way_first():
    assert displaced(
        [FakeRequest(("b",)), FakeRequest(("b",)), FakeRequest(("a",), stalled=True)]
    ) == [2]


@pytest.mark.parametrize(
    "held",
    [[FakeRequest((name,)) for name in "ab"], [FakeRequest(("a",), False, True) for _ in "12"]],
    ids=["modest and moving", "with Postfix"],
)
def test_others_keep_their_places(held):
    with pytest.raises(Refusal) as refused:
        displaced(held)
    assert refused.value.code is Code.BUSY
    assert not any(request.refusal for request in held)
