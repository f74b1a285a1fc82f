"""A request is made from the message alone, and is no other message's."""

import pytest

from idmx_milter.outbound.delivery import events as e
from idmx_milter.outbound.delivery.machine import apply
from idmx_milter.outbound.delivery.recognition import new_delivery
from idmx_milter.outbound.delivery.request import new_request
from idmx_milter.outbound.message.content import MessageContent
from idmx_milter.outbound.message.identity import identify
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.outbound.message.trace import read_trace
from idmx_milter.protocol.outcome import Kind, Outcome
from idmx_milter.protocol.schedule import Schedule

BOB, CAROL = "bob@b.test", "carol@b.test"
POSTFIX_UID = 101


def received(queue_id="A1", second=0):
    return f"Received: by a.test (Postfix) id {queue_id}; 1 Jan 2027 00:00:0{second} +0000\r\n"


def picked_up(queue_id, user=POSTFIX_UID):
    return received(queue_id).replace("(Postfix)", f"(Postfix, from userid {user})")


def queued(head=None, body="Hello.", ident="A1"):
    content = MessageContent(None)
    content.feed(f"{received() if head is None else head}Subject: x\r\n\r\n{body}\r\n".encode())
    content.finish()
    trace = read_trace(content.fields(), POSTFIX_UID)
    identity = identify("alice@a.test", content, trace, ident, keeps_received=head != "")
    return Mail(Address.parse("alice@a.test"), content, trace, identity, True, False, ())


def keys(mail, *rounds):
    """Under a new ledger. Each round names the recipients, who are all deferred."""
    delivery, found = new_delivery(mail.identity, "", "b.test", True), []
    for names in rounds or [[BOB]]:
        request, head = new_request(delivery, mail, names)
        deferred = dict.fromkeys(names, Outcome(Kind.DEFERRED, "4.2.2", ""))
        delivery = apply(
            apply(delivery, e.Brought(names, "", 0)), e.RequestOpened(request, head, 0)
        )
        delivery = apply(delivery, e.Attempted(deferred, e.Timing(Schedule(), 0, 0, 0)))
        found.append(request.key)
    return found


@pytest.mark.parametrize("message", [{}, {"ident": ""}, {"head": "", "ident": "4Zq1xw0Lk9z9sQ"}])
def test_a_lost_ledger_repeats_the_keys(message):
    assert keys(queued(**message), [BOB], [BOB]) == keys(queued(**message), [BOB], [BOB])


def test_it_does_so_after_postfix_has_heard_of_some_recipients():
    before = keys(queued(), [BOB, CAROL], [BOB], [BOB])
    assert len(set(before)) == 3
    assert keys(queued(), [BOB], [BOB]) == before[1:]


@pytest.mark.parametrize("ident", ["A1", "", "4Zq1xw0Lk9z9sQ"])
def test_a_requeue_changes_no_key(ident):
    first = received(ident or "A1")
    heads = [first, picked_up("B2") + first, picked_up("C3") + picked_up("B2") + first]
    assert len({keys(queued(head, ident=ident))[0] for head in heads}) == 1


def test_no_two_messages_share_a_key():
    messages = [
        queued(),
        queued(body="Other bytes."),
        queued(received("B2"), ident="B2"),
        queued(received(second=1)),  # the short ID is reused
        # It is sent again with its old fields; then that copy is requeued.
        queued(picked_up("B2", user=1000) + received(), ident=""),
        queued(picked_up("D4") + received("C3") + received(), ident="C3"),
        queued(picked_up("B2"), ident="B2"),
        *(queued("", ident=ident) for ident in ("A1", "A1", "", "")),
    ]
    assert len({keys(mail)[0] for mail in messages}) == len(messages)


def test_a_message_that_quotes_its_boundary_gets_another():
    def boundary(mail):
        return new_request(new_delivery(mail.identity, "", "b.test", True), mail, [BOB])[
            0
        ].framing.boundary

    first = boundary(queued())
    assert boundary(queued(body=f"--{first}")) != first


def test_the_milters_field_counts_only_in_its_own_message():
    own = "by a.test (postfix-idmx) id A1;\r\n\t1 Jan 2027 00:00:00 +0000\r\n"
    head = f"{received()}X-IDMX-Received: {own}"
    assert queued(head).as_first_posted()[0] == f"Received: {own}Subject: x\r\n\r\n".encode()
    again = queued(received("B2") + head, ident="B2")
    assert again.as_first_posted()[0] == again.content.head
