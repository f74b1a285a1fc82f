"""Which connections are closed."""

from idmx_milter.inbound.http.connections import Connection, surplus

NOW = 1000


def idle(source, seconds, used=True):
    return Connection(source, NOW - seconds, used=used)


def test_a_connection_may_rest_longer_once_it_was_used():
    silent, forgotten = idle("a", 11, used=False), idle("a", 301)
    kept = [idle("a", 9, used=False), idle("a", 299), Connection("a", 0, requests=1, used=True)]
    assert surplus([silent, forgotten, *kept], 100, NOW) == {silent: "silent", forgotten: "idle"}


def test_a_source_loses_its_oldest_idle_connections():
    busy = Connection("a", 0, requests=1, used=True)
    many = [idle("a", age) for age in range(257)]
    assert surplus([busy, *many, idle("b", 290)], 1000, NOW) == dict.fromkeys(many[-2:], "share")


def test_at_the_limit_the_source_with_the_most_loses_first_and_then_the_oldest():
    hoard = [idle("a", age) for age in range(3)]
    everyone = [*hoard, oldest := idle("b", 200), idle("c", 100)]
    assert surplus(everyone, 5, NOW) == {}
    assert set(surplus(everyone, 3, NOW)) == set(hoard[1:])
    assert set(surplus(everyone, 2, NOW)) == {*hoard[1:], oldest}
