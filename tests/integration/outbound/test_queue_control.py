"""postsuper works on IDMX mail as on any other, and the ledger follows the queue."""

import sqlite3
import threading
from contextlib import closing

import pytest

from tests.integration.outbound.helpers import on_hold
from tests.lab import wait_for
from tests.lab.answers import LOST_ATTEMPT, accept, after, hang_up
from tests.lab.namespace import run


def held(sender):
    return sender.cli_json("status")["held"]


def ledger_rows(sender):
    with closing(sqlite3.connect(sender.state_dir / "outbound/ledger.sqlite")) as ledger:
        return ledger.execute("SELECT count(*) FROM deliveries").fetchone()[0]


def strip_received(sender):
    sender.postconf(header_checks=sender.table("checks", "/^Received:/ IGNORE", "regexp"))
    sender.reload_postfix()


def test_a_requeued_message_repeats_its_request(sender, routed, mx, way_out):
    receiver = routed(hang_up)
    tag = sender.send(f"bob@{receiver.domain}")
    for _ in range(2):
        queue_id = on_hold(sender, f"bob@{receiver.domain}")
        sender.requeue(queue_id)
        wait_for(lambda old=queue_id: [row["queue_id"] for row in held(sender)] not in ([], [old]))
    receiver.answers = [accept]
    sender.drain()
    assert len(receiver.posts) > 2
    assert len({(post.key, bytes(post.body)) for post in receiver.posts}) == 1
    assert not mx.mail(tag)


def test_a_message_on_hold_is_not_tried_until_it_is_released(sender, routed):
    stuck, clock = routed(hang_up), routed(hang_up)
    sender.send(f"bob@{stuck.domain}")
    queue_id = on_hold(sender, f"bob@{stuck.domain}")
    tried, stuck.answers = len(stuck.posts), [accept]
    clock.answers = [*LOST_ATTEMPT * 2, accept]  # its retries show that time has passed
    sender.send(f"bob@{clock.domain}")
    sender.wait_for_log(f"bob@{clock.domain}", "status=sent")
    assert len(stuck.posts) == tried
    sender.tool("postsuper", "-H", queue_id)
    sender.drain()
    assert len(stuck.posts) == tried + 1


def test_deleted_and_finished_mail_leaves_the_ledger(lab, sender, routed):
    receiver = routed(hang_up)
    sender.send(f"bob@{receiver.domain}")
    queue_id = on_hold(sender, f"bob@{receiver.domain}")
    tried = len(receiver.posts)
    lab.dns.set(f"_idmx.{receiver.domain}", "SVCB")
    sender.cli("discover", receiver.domain)
    assert receiver.domain in sender.routes()
    sender.tool("postsuper", "-d", queue_id)
    wait_for(lambda: receiver.domain not in sender.routes(), "the route to go")
    assert held(sender) == []
    assert len(receiver.posts) == tried
    assert ledger_rows(sender) > 0
    sender.configure(testing={"give_up": "5s"})  # entries are kept for a fifth of that
    wait_for(lambda: ledger_rows(sender) == 0, "the ledger to empty")
    sender.configure(testing={"give_up": None})


@pytest.mark.parametrize("by", ["submit", "sendmail"])
def test_it_all_works_where_the_operator_strips_received(sender, routed, by):
    strip_received(sender)
    receiver = routed(*LOST_ATTEMPT * 2, accept)
    message = b"Message-ID: <same@a.test>\r\nDate: Thu, 31 Dec 2026 12:00:00 +0000\r\n\r\nTwin.\r\n"
    getattr(sender, by)(f"bob@{receiver.domain}", message)
    sender.drain()
    assert len({(post.key, bytes(post.body)) for post in receiver.posts}) == 1
    assert b"Received" not in receiver.posts[0].message
    getattr(sender, by)(f"bob@{receiver.domain}", message)
    sender.drain()
    assert len({post.key for post in receiver.posts}) == 2


def test_without_received_a_result_that_postfix_missed_is_kept_for_it(sender, routed):
    strip_received(sender)
    release = threading.Event()
    receiver = routed(after(release))
    sender.send(f"bob@{receiver.domain}", by="sendmail")
    wait_for(lambda: receiver.posts)
    sender.stop_postfix()
    release.set()
    sender.start_postfix()
    sender.drain()
    assert b"Received" not in receiver.posts[0].message
    assert len(receiver.posts) == 1


def test_a_full_state_disk_defers_and_loses_nothing(lab, mx):
    sender = lab.host("small-disk.test", sends=True, start=False)
    sender.state_dir.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", sender.state_dir)
    sender.start()
    receiver = lab.receiver("roomy.test", mx=mx)
    sender.cli("discover", receiver.domain)
    filler = sender.state_dir / "filler"
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(8 << 20))
    tags = [sender.send("large@roomy.test", (b"x" * 998 + b"\r\n") * 600)]
    sender.wait_for_deferral("large@roomy.test", "No space left")
    # The ledger may have room for a few more in the pages that it already has.
    tags += [sender.send("small@roomy.test") for _ in range(20)]
    sender.wait_for_deferral("small@roomy.test", "disk is full")
    mx.wait_for_mail(sender.send("bob@mx.test"))
    assert "is full, so IDMX mail waits" in sender.cli("doctor", check=False).stdout
    filler.unlink()
    sender.drain()
    assert [len(receiver.posts_of(tag)) for tag in tags] == [1] * len(tags)
    assert "Traceback" not in sender.milter.output()


def test_without_showq_mail_is_retried_and_only_doctor_says_so(lab, mx):
    sender = lab.host("no-showq.test", sends=True)
    sender.postconf("-MX", "showq/unix")
    sender.reload_postfix()
    receiver = lab.receiver("patient.test", *LOST_ATTEMPT * 2, accept, mx=mx)
    sender.cli("discover", receiver.domain)
    earlier = sender.log_lines("postqueue", "down")  # a listing may have been under way
    sender.send("bob@patient.test")
    sender.drain()
    assert len(receiver.posts) == len(LOST_ATTEMPT) * 2 + 1
    assert "has no showq service" in sender.cli("doctor", check=False).stdout
    assert sender.log_lines("postqueue", "down") == earlier
