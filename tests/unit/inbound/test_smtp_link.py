"""Replies are read alike however they are cut up, and no wait is endless."""

import asyncio
from unittest.mock import Mock

import pytest

from idmx_milter.postfix.smtp.link import SmtpError, SmtpLink


def replies(pieces, count, hang_up=False):
    async def read():
        link, loop = SmtpLink(), asyncio.get_running_loop()
        link.connection_made(Mock())
        for piece in pieces:
            loop.call_soon(link.data_received, piece)
        if hang_up:
            loop.call_soon(link.connection_lost, ConnectionResetError())
        return [str(reply) for reply in await link.replies(count, timeout=0.05)]

    return asyncio.run(read())


@pytest.mark.parametrize("size", [1, 7, 100])
def test_pieces_of_any_size(size):
    text = b"250-a\r\n250 b\r\n550 c\x1b\n250\r\n"
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert replies(pieces, 3) == ["250 a b", "550 c?", "250 "]


def test_a_last_word_answers_the_remaining_commands():
    assert replies([b"250 a\r\n421 b\r\n"], 3, hang_up=True) == ["250 a", "421 b", "421 b"]


@pytest.mark.parametrize(
    ("data", "hang_up", "error"),
    [
        (b"250 a\r\n", True, "closed"),
        (b"250 a\r\n", False, "timed out"),
        (b"hello\r\n", False, "not an SMTP reply"),
        (b"2" * 70_000, False, "not an SMTP reply"),
    ],
    ids=["closed", "silent", "garbled", "endless"],
)
def test_a_missing_reply_is_an_error(data, hang_up, error):
    with pytest.raises(SmtpError, match=error):
        replies([data], 2, hang_up)
