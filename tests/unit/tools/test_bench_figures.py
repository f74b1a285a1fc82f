from collections import Counter

from tools.bench import resolver
from tools.bench.other_mail import mixed_zones
from tools.bench.results import Figure, Result, results_table


def test_the_ratio_is_that_of_the_medians():
    fast, slow = Figure("a", [300, 10, 200], "/s"), Figure("b", [100], "/s")
    [row] = results_table([Result("w", fast, slow)]).splitlines()[2:]
    assert row == "| w | a: 200/s (10 to 300) | b: 100/s | 2.00× |"


def test_new_domains_come_in_the_resolvers_shares():
    assert Counter(mixed_zones(300)) == {resolver.QUICK: 279, resolver.SLOW: 15, resolver.MUTE: 6}
