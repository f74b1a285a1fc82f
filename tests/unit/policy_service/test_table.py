import pytest

from policy_service.memcache import Connection
from policy_service.table import Table


class Wire:
    written, closed = b"", False

    def write(self, data):
        self.written += data

    def close(self):
        self.closed = True


def connected(table):
    def look_up(key, addresses):
        return "route" if table.routes(key, addresses) else None

    connection, wire = Connection(look_up, set()), Wire()
    connection.connection_made(wire)
    return connection, wire


def resolves(table, *keys):
    connection, wire = connected(table)
    for key in keys:
        connection.data_received(f"get {key}\r\n".encode())
    assert wire.written.count(b"END\r\n") == len(keys)
    return b"route" in wire.written


@pytest.fixture
def table():
    table = Table()
    table.follow_milter({"b.test", "c.test"})
    return table


def test_only_a_bare_domain_is_answered(table):
    assert resolves(table, "bob@b.test", "b.test")
    assert not resolves(table, "bob@b.test", "@b.test", ".b.test", "sub.b.test", "*")


@pytest.mark.parametrize(
    ("keys", "routed"),
    [
        (["bob+x@b.test", "bob@b.test", "b.test"], True),
        (['"bob+x"@b.test', "b.test"], True),
        (["carol@b.test", "b.test"], False),
        (["bob+x@b.test", ".test", "carol@b.test", "b.test"], False),
        (["bob+x@c.test", "c.test"], False),
        (["b.test"], True),  # we cannot tell whose mail it is
    ],
)
def test_without_the_milter_only_committed_recipients_are_routed(table, keys, routed):
    table.hold_only([("b.test", "Bob+x@b.test")])
    assert resolves(table, *keys) == routed


def test_where_postfix_rewrites_recipients_their_whole_domain_is_held(table):
    table.hold_only([("b.test", "robert@b.test")], whole_domains=True)
    assert resolves(table, "bob@b.test", "b.test")
    assert not resolves(table, "bob@c.test", "c.test")


def test_a_daemon_that_leaves_does_not_hang_up_before_a_domain(table):
    connection, wire = connected(table)
    connection.data_received(b"get bob@b.test\r\n")
    connection.leave()
    assert not wire.closed
    connection.data_received(b"get b.test\r\n")
    assert wire.closed
    assert wire.written.endswith(b"VALUE b.test 0 5\r\nroute\r\nEND\r\n")
