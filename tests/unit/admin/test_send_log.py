"""Reading the log for `send`, where no real filter is at hand to write it."""

from idmx_milter.admin.send.log import LogTrail
from idmx_milter.admin.send.message import TrialMessage
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.mailbox import Mailbox

MESSAGE = TrialMessage(Mailbox.parse("alice@a.test"), Mailbox.parse("bob@b.test"))
QUEUED = f"A1: message-id={MESSAGE.message_id}"


def delivery(queue_id, status, answer):
    return f"{queue_id}: to=<bob@b.test>, relay=r[::1]:25, delay=1, status={status} ({answer})"


def ends_after(tmp_path, *texts):
    (log := tmp_path / "log").write_text("earlier\n")
    trail = LogTrail(MESSAGE, Settings({"maillog_file": str(log)}, ()))
    for text in texts:
        line = f"Jan 01 00:00:00 mx postfix/x[1]: {text}\n"
        for part in (line[:40], line[40:]):
            with log.open("a") as file:
                file.write(part)
            trail.read()
    return trail.ends()


def test_a_copy_with_a_new_message_id_is_followed(tmp_path):
    [end] = ends_after(
        tmp_path,
        QUEUED,
        "B2: message-id=<new@a.test>",
        delivery("B2", "bounced", "550 no"),
        delivery("A1", "sent", "250 Ok: queued as B2"),
    )
    assert (end.sent, end.text) == (False, "bounced, relay r[::1]:25: 550 no")


def test_another_message_to_the_recipient_is_not_ours(tmp_path):
    assert not ends_after(tmp_path, QUEUED, delivery("B2", "sent", "250 Ok"))


def test_a_filter_that_drops_it_has_not_delivered(tmp_path):
    [end] = ends_after(tmp_path, QUEUED, delivery("A1", "sent", "250 Ok, discarded, id=1"))
    assert not end.sent


def test_the_members_of_a_local_alias_are_followed_into_later_copies(tmp_path):
    def member(queue_id, address, status, answer):
        return delivery(queue_id, status, answer).replace("to=", f"to=<{address}>, orig_to=")

    ends = ends_after(
        tmp_path,
        QUEUED,
        member("A1", "ann@b.test", "sent", "delivered to mailbox"),
        QUEUED.replace("A1", "B2"),
        delivery("A1", "sent", "forwarded as B2"),
        QUEUED.replace("A1", "C3"),
        member("B2", "cy@c.test", "sent", "250 Ok: queued as C3"),
        delivery("C3", "bounced", "550 no").replace("bob@b.test", "cy@c.test"),
        delivery("C3", "sent", "250 Ok").replace("bob@b.test", "archive@a.test"),
    )
    assert [(end.address, end.sent) for end in ends] == [("ann@b.test", True), ("cy@c.test", False)]
