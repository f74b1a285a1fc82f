"""Reading logs that the lab's Postfix cannot be made to write: old, long, rotated or unlucky."""

import bz2
import gzip
import os
import time
from datetime import datetime

import pytest

from idmx_milter.admin.trace import pages
from idmx_milter.admin.trace.query import Query
from idmx_milter.admin.trace.search import find_timelines
from idmx_milter.admin.trace.source import open_log

A, B, C = "AAAAAA1", "BBBBBB2", "CCCCCC3"
FILTER, MX = "127.0.0.1[127.0.0.1]:10024", "mx.b.test[192.0.2.1]:25"
FILLER = [f"smtpd[1]: connect from unknown[192.0.2.{number % 256}]" for number in range(600)]
NOW = time.time()


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(pages, "PAGE_SIZE", 1000)
    monkeypatch.setattr(pages, "_PACKED_SIZE", 100)


def arrival(queue_id, message_id="<m@a.test>", client="localhost[127.0.0.1]"):
    return [
        f"smtpd[1]: {queue_id}: client={client}",
        f"cleanup[1]: {queue_id}: message-id={message_id}",
        f"qmgr[1]: {queue_id}: from=<alice@a.test>, size=1, nrcpt=1 (queue active)",
    ]


def attempt(queue_id, status="sent", answer="250 Ok", relay=MX, to="bob@b.test", by="smtp"):
    line = f"{by}[1]: {queue_id}: to=<{to}>, relay={relay}, dsn=2.0.0, status={status} ({answer})"
    return [line] + [f"qmgr[1]: {queue_id}: removed"] * (status != "deferred")


def traditional(at):
    return time.strftime("%b %e %H:%M:%S", time.localtime(at))


def rfc3339(at):
    return datetime.fromtimestamp(at).astimezone().isoformat()


def text(lines, stamp=traditional, at=NOW):
    return "".join(f"{stamp(at)} mx postfix/{line}\n" for line in lines).encode()


def found_in(path, query="bob@b.test", most=10, since=0):
    with open_log(str(path), since) as log:
        return find_timelines(log, Query.parse(query), most)[0], log.unread


@pytest.fixture
def find(tmp_path):
    """Each timeline's queue IDs and the kinds of its results."""

    def find(lines, query="bob@b.test", **options):
        (tmp_path / "log").write_bytes(text(lines))
        timelines, _ = found_in(tmp_path / "log", query, **options)
        return [(each.queue_ids, [r.event.kind for r in each.results()]) for each in timelines]

    return find


@pytest.mark.parametrize("gap", [[], FILLER], ids=["near", "far"])
def test_each_use_of_a_queue_id_is_another_message(find, gap):
    lines = [*arrival(A), *gap, *attempt(A, "bounced"), *gap]
    lines += [*arrival(A), *attempt(A, "deferred"), *gap]  # `postsuper -d ALL` names none
    lines += [*arrival(A), *gap, *attempt(A, to="carol@b.test")]
    assert find(lines, A) == [([A], ["refused"]), ([A], ["deferred"]), ([A], ["delivered"])]
    assert find(lines) == [([A], ["refused"]), ([A], ["deferred"])]


def test_a_link_leads_to_the_use_of_the_id_at_that_time(find):
    lines = [*arrival(B), *attempt(B, "bounced", to="x@b.test"), *arrival(A)]
    lines += [*arrival(B, "<new@a.test>"), *attempt(A, answer=f"250 queued as {B}", relay=FILTER)]
    lines += [*attempt(B), *arrival(B), *attempt(B, "bounced", to="y@b.test")]
    assert find(lines, A) == find(lines, "<new@a.test>") == [([A, B], ["delivered"])]


@pytest.mark.parametrize(
    ("relay", "by", "answer"),
    [
        (MX, "smtp", f"250 Ok: queued as {B}"),
        (MX, "smtp", f"250 2.0.0 handed to SMTP as {B}: why not"),
        ("mx[idmx/to/b.test]", "idmx/lmtp", f"250 2.0.0 accepted, queued as {B}"),
    ],
)
def test_a_strangers_answer_and_message_id_join_nothing(find, relay, by, answer):
    lines = [*arrival(A), *arrival(B), *attempt(A, "sent", answer, relay, by=by)]
    lines += attempt(B, "bounced")
    assert find(lines) == [([A], ["delivered"]), ([B], ["refused"])]


def test_a_filter_that_names_no_queue_id_is_followed(find):
    lines = [*arrival(A), *attempt(A, relay="spamassassin", by="pipe")]
    lines += [f"pickup[1]: {B}: uid=8 from=<alice@a.test>", *arrival(B)[1:], *attempt(B, "bounced")]
    assert find(lines, A) == find(lines, B) == [([A, B], ["refused"])]


def test_a_message_that_is_sent_twice_is_not_taken_for_a_filters(find):
    mailbox = {"relay": "mx[private/dovecot-lmtp]", "by": "lmtp"}
    lines = [*arrival(A), *arrival(B), *attempt(A, **mailbox), *attempt(B, **mailbox)]
    assert find(lines) == [([A], ["delivered"]), ([B], ["delivered"])]


def test_a_filter_that_drops_it_has_not_delivered(find):
    lines = [*arrival(A), *attempt(A, answer="250 2.7.0 Ok, discarded, id=1", relay=FILTER)]
    assert find(lines) == [([A], ["discarded"])]


def test_the_members_of_a_local_alias_are_followed_into_later_copies(tmp_path):
    def member(address):
        return f"{address}>, orig_to=<bob@b.test"

    lines = [*arrival(A), attempt(A, relay="local", to=member("ann@b.test"), by="local")[0]]
    lines += [*arrival(B)[1:], *attempt(A, answer=f"forwarded as {B}", relay="local", by="local")]
    lines += [*arrival(C), *attempt(B, "sent", f"250 queued as {C}", FILTER, member("cy@c.test"))]
    lines += [attempt(C, "bounced", to="cy@c.test")[0], *attempt(C, to="archive@a.test")]
    (tmp_path / "log").write_bytes(text(lines))
    [timeline], _ = found_in(tmp_path / "log")
    results = [
        (r.address, r.event.kind) for r in timeline.results(timeline.members_of("bob@b.test"))
    ]
    assert results == [("ann@b.test", "delivered"), ("cy@c.test", "refused")]


def test_only_the_latest_are_shown(find):
    ids = [f"{number:08X}" for number in range(200)]
    lines = [line for each in ids for line in (*arrival(each, f"<{each}@a>"), *attempt(each))]
    assert [found for [found], _ in find(lines, most=3)] == ids[-3:]


@pytest.mark.parametrize("logged", ["Jörg@Bücher.test", "jörg@XN--bcher-kva.test"])
@pytest.mark.parametrize(
    "typed", ["JÖRG@BÜCHER.TEST.", "Jörg <jörg@xn--bcher-kva.test>", "to=<jörg@bücher.test>,"]
)
def test_an_address_is_found_however_it_is_written(find, logged, typed):
    lines = [*arrival(A), *attempt(A, to=logged), *arrival(B), *attempt(B, to=f"x{logged}")]
    assert find(lines, typed) == [([A], ["delivered"])]


@pytest.mark.parametrize("typed", ["", "<>", "bob", "bob@", "@b.test", "a@b\x1b[2J", "x" * 2000])
def test_what_can_be_no_query_is_refused(typed):
    with pytest.raises(ValueError, match=r"is no address|control character"):
        Query.parse(typed)


@pytest.mark.parametrize("stamp", [traditional, rfc3339])
@pytest.mark.parametrize(
    "suffixes",
    [(".10.gz", ".2.gz", ".1"), ("-20261230.gz", "-20261231", ".20270101-000000.gz")],
)
def test_a_message_is_followed_through_rotated_files(tmp_path, stamp, suffixes):
    parts = [arrival(A), attempt(A, "deferred"), attempt(A, "deferred"), attempt(A)]
    times = [int(NOW) - days * 86_400 for days in (300, 200, 100, 0)]
    for suffix, lines, at in zip([*suffixes, ""], parts, times, strict=True):
        halves = [text(half, stamp, at) for half in ([*FILLER, *lines], FILLER)]
        path = tmp_path / f"mail.log{suffix}"
        path.write_bytes(b"".join(map(gzip.compress if ".gz" in suffix else bytes, halves)))
        os.utime(path, (at, at))
    [timeline], unread = found_in(tmp_path / "mail.log", "m@a.test")
    logged = [event.line.time for event in timeline.events]
    assert logged == pytest.approx([times[0]] * 3 + times[1:] + times[3:], abs=3600, rel=0)
    assert not unread
    assert not found_in(tmp_path / "mail.log", "m@a.test", since=times[1])[0]


def test_files_that_cannot_be_read_are_named_and_half_a_line_is_left(tmp_path):
    (tmp_path / "log").write_bytes(text([*arrival(A), *attempt(A)[:1]])[:-3])
    (tmp_path / "log.1.gz").write_bytes(gzip.compress(text(FILLER))[:-20])
    (tmp_path / "log.2.bz2").write_bytes(bz2.compress(text(FILLER)))
    timelines, unread = found_in(tmp_path / "log")
    assert not timelines
    assert [part.removeprefix(f"{tmp_path}/") for part in unread] == [
        "log.1.gz: it is cut short",
        "log.2.bz2: of compressed files, only gzip's are read",
    ]
