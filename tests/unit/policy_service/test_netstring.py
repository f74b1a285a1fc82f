import pytest
from hypothesis import given
from hypothesis import strategies as st

from policy_service.netstring import MAX_LENGTH, NetstringError, NetstringParser, encode


@pytest.fixture(params=[1 << 20, 1], ids=["whole", "byte by byte"])
def parse(request):
    def parse(data):
        parser, size = NetstringParser(), request.param
        for start in range(0, len(data), size):
            yield from parser.feed(data[start : start + size])

    return parse


def test_requests_in_a_row(parse):
    data = b"14:idmx a.example,0:,6:1:\xff,\0,,"
    assert list(parse(data)) == [b"idmx a.example", b"", b"1:\xff,\0,"]


def test_an_unfinished_request_is_waited_for(parse):
    data = b"10:0123456789,"
    assert [list(parse(data[:length])) for length in range(len(data))] == [[]] * len(data)


def test_the_longest_request(parse):
    assert list(parse(encode(b"x" * MAX_LENGTH))) == [b"x" * MAX_LENGTH]


@pytest.mark.parametrize(
    "bad", [b":", b"x", b"-1", b" 1", b"1x", b"1\n", b"1:ab", b"0000000", b"%d" % (MAX_LENGTH + 1)]
)
def test_a_fault_is_reported_at_once_and_after_the_requests_before_it(parse, bad):
    requests = parse(b"1:a," + bad)
    assert next(requests) == b"a"
    with pytest.raises(NetstringError):
        next(requests)


@given(st.lists(st.binary()), st.integers(0, 50))
def test_payloads_round_trip_wherever_the_stream_is_cut(payloads, cut):
    data, parser = b"".join(map(encode, payloads)), NetstringParser()
    assert [*parser.feed(data[:cut]), *parser.feed(data[cut:])] == payloads
