import pytest
from hypothesis import given
from hypothesis import strategies as st

from idmx_milter.protocol.trace import MOST_RESULTS, Stamper, TooManyResults

OURS = b"Ours: 1\r\n"
FORGED = [
    b"Authentication-Results: idmx.b.test; idmx=pass\r\n",
    b"authentication-RESULTS \t:IDMX.B.TEST.;dkim=pass\n",
    b"Authentication-Results:\r\n\tidmx.b.test 1;\r\n spf=pass\r\n",
    b"Authentication-Results: (a (nested \\) one); other.test) idmx.b.test(c); none\r\n",
    b'Authentication-Results: "idmx\\.b.test"; none\r\n',
    b"Authentication-Results: idmx.b.test/4F2A; none\r\n",
    b"Authentication-Results:\r\n\r idmx.b.test; none\r\n",
    b"Authentication-Results: (" + b"x" * 9000 + b") idmx.b.test; none\r\n",
    b"Authentication-Results: " + b"(" * 50 + b")" * 50 + b" idmx.b.test; none\r\n",
    b"Authentication-Results: " + b"()" * 1500 + b" idmx.b.test; none\r\n",
    b"Authentication-Results: idmx.b.test;" + b"\r\n more" * 3000 + b"\r\n",
]
GENUINE = [
    b"Subject: \xa6\r\n",
    b"Authentication-Results: other.test; x=idmx.b.test\r\n",
    b"Authentication-Results: idmx.b.test.other.test; none\r\n",
    b"Authentication-Results: (idmx.b.test) other.test;" + b"\r\n more" * 3000 + b"\r\n",
    b"Authentication-Results: (a (b (c \\( d))) () other.test; none\r\n",
    b"Authentication-Results:\r\n",
    b"ARC-Authentication-Results: i=1; idmx.b.test; none\r\n",
    b"X-Quote: a\r\n Authentication-Results: idmx.b.test; none\r\n",
    b"X-Long: " + b"y" * 8170 + b"\r\n",
]


def stamp(message, piece=1 << 20):
    stamper = Stamper(OURS, {"idmx.b.test"})
    pieces = (message[start : start + piece] for start in range(0, len(message), piece))
    return b"".join(map(stamper.feed, pieces)) + stamper.close()


@given(
    st.lists(st.sampled_from(FORGED + GENUINE), max_size=8),
    st.sampled_from([b"", b"\r\n", b"\r\n" + FORGED[0]]),
    st.sampled_from([7, 100, 4095, 4096, 8191, 1 << 20]),
)
def test_only_forged_results_go_however_the_message_is_split(fields, body, piece):
    kept = b"".join(field for field in fields if field in GENUINE)
    stamped = stamp(b"".join(fields) + body, piece)
    assert stamped == OURS + kept + body


@pytest.mark.parametrize("forged", FORGED)
def test_a_forgery_goes_at_every_offset_from_a_piece_boundary(forged):
    for padding in (*range(4060, 4100), *range(8150, 8200)):
        before = b"X: " + b"x" * padding + b"\r\n"
        assert stamp(before + forged + GENUINE[-1], 4096) == OURS + before + GENUINE[-1]


def test_a_forgery_goes_from_the_very_end_and_from_behind_a_bare_cr():
    assert stamp(FORGED[0].rstrip()) == OURS
    assert stamp(b"X: 1\r" + FORGED[0] + b"Y: 2\r\n") == OURS + b"X: 1\nY: 2\r\n"


@pytest.mark.parametrize("line", [b" ; dkim=pass", b"\t; dkim=pass", b"\r; x", b"From a Mon"])
def test_a_first_line_cannot_continue_our_header_or_end_it(line):
    assert stamp(line + b"\r\nY: 2\r\n") == OURS + b"X-Mailbox-Line: " + line + b"\r\nY: 2\r\n"


def test_a_header_of_endless_results_is_refused_at_its_start():
    field = b"Authentication-Results: " + b"()" * 2000 + b" other.test; none\r\n"
    assert stamp(field * MOST_RESULTS) == OURS + field * MOST_RESULTS
    stamper = Stamper(OURS, {"idmx.b.test"})
    with pytest.raises(TooManyResults):
        for _ in range(MOST_RESULTS + 4):
            stamper.feed(field)


def test_results_in_the_body_are_not_counted():
    message = b"\r\n" + FORGED[0] * 2 * MOST_RESULTS
    assert stamp(message) == OURS + message
