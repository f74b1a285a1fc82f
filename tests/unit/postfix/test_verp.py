import pytest

from idmx_milter.postfix.routing.verp import unexpanded


@pytest.mark.parametrize(
    ("local", "originals"),
    [
        ("list-b-ob=my-peer.test", ["list"]),
        ("list-news+B-ob-My-Peer.test", ["list-news"]),
        ('"the list=b-ob=my-peer.test"', ["the list"]),
        ("list-news-alias=a.test", ["list-news", "list"]),
        ("alice", []),
        ("sales-de-hans.meier", []),
        ("no-reply-shop", []),
    ],
)
def test_the_senders_that_verp_may_have_expanded(local, originals):
    found = unexpanded(f"{local}@a.test", "b-ob@my-peer.test", "-=+")
    assert found == [f"{original}@a.test" for original in originals]


def test_the_null_sender_is_never_expanded():
    assert unexpanded("", "bob@peer.test", "-=+") == []
