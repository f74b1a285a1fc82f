"""Runs each target without atheris, so that none falls behind the code that it checks."""

import random

import pytest

from tools.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_the_invariants_hold_around_the_seeds(name):
    check, seeds = TARGETS[name]
    chance = random.Random(name)
    for seed in seeds:
        check(seed)
        for _ in range(150):
            at, source = chance.randrange(len(seed)), chance.randrange(len(seed))
            patch = chance.choice([b"", chance.randbytes(1), seed[source : source + 8]])
            check(seed[:at] + patch + seed[at + chance.randrange(3) :])
