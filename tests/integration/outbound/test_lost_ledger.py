"""A request in doubt is repeated with the same key and bytes although the ledger is gone."""

import pytest

from tests.integration.outbound.helpers import one_request
from tests.lab import wait_for
from tests.lab.answers import LOST_ATTEMPT, accept, each, hang_up, result, results
from tests.lab.awkward import AWKWARD


@pytest.fixture(scope="module")
def sender(lab):
    main = {"header_checks": "regexp:{{/^User-Agent:/ IGNORE}}"}
    return lab.host("a.test", sends=True, main=main, config={"testing": {"first_retry": "1h"}})


def lose_the_ledger(sender):
    if sender.milter.running:
        sender.milter.kill()
    for path in (sender.state_dir / "outbound").glob("ledger.sqlite*"):
        path.unlink()
    sender.milter.start()


def test_each_way_out_is_repeated(sender, routed, mx):
    receiver, tags = routed(hang_up), {}
    for name, parts in AWKWARD.items():
        tags[f"direct{len(tags)}"] = sender.send(f"direct{len(tags)}@{receiver.domain}", **parts)
        assert b"(postfix-idmx)" in receiver.posts[-1].message, name
    tags["sendmail"] = sender.send(f"sendmail@{receiver.domain}", by="sendmail")
    sender.configure(outbound={"direct": "off"})
    tags["queued"] = sender.send(f"queued@{receiver.domain}")
    for user in tags:
        sender.wait_for_deferral(f"{user}@{receiver.domain}", "no answer")
    receiver.answers, before = [accept], len(receiver.posts)
    lose_the_ledger(sender)
    sender.drain()
    assert len(receiver.posts) == before + len(tags)
    assert [user for user, tag in tags.items() if not one_request(receiver.posts_of(tag))] == []
    assert not mx.mail()


@pytest.mark.parametrize("way", ["direct", "queued", "sendmail"])
def test_a_request_is_repeated_after_postsuper_r_too(sender, routed, way):
    sender.configure(outbound={"direct": "auto" if way == "direct" else "off"})
    receiver = routed(hang_up)
    sender.send(to := f"bob@{receiver.domain}", **({"by": way} if way == "sendmail" else {}))
    sender.wait_for_deferral(to, "no answer")
    assert (b"(postfix-idmx)" in receiver.posts[0].message) == (way == "direct")
    queue_id = sender.wait_for_deferral(to, "no answer")["queue_id"]
    sender.milter.kill()
    sender.requeue(queue_id)
    sender.wait_for_deferral(to, "connect to")
    receiver.answers = [accept]
    lose_the_ledger(sender)
    sender.drain()
    assert one_request(receiver.posts)


def test_it_finds_its_way_back_through_earlier_deferrals(sender, routed):
    first = results(lambda to: [result(to[0]), result(to[1], "deferred", "mailbox_full")])
    full = each("deferred", "mailbox_full")
    receiver = routed(first, full, *LOST_ATTEMPT, full, accept)
    bob, carol = (f"{user}@{receiver.domain}" for user in ("bob", "carol"))
    sender.send([bob, carol], by="sendmail")
    for posts, then in enumerate(["flush", "flush", "lose", "flush"], 1):
        wait_for(lambda n=posts: len(sender.log_lines(carol, "status=deferred")) == n)
        sender.wait_for_deferral(carol)
        sender.tool("postqueue", "-f") if then == "flush" else lose_the_ledger(sender)
    sender.drain()
    requests = [(post.key, bytes(post.body)) for post in receiver.posts]
    assert (len(set(requests)), requests[2 + len(LOST_ATTEMPT) :]) == (3, requests[1:3])
