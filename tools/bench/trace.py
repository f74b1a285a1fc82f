"""The row on `trace`, in a long log that is kept in each of three ways."""

import gzip
import itertools
import json
import os
import random
import socket
import time
from datetime import datetime
from pathlib import Path

from tests.lab import Lab, wait_for
from tests.lab.journal import start_journal
from tests.lab.namespace import run
from tools.bench.results import Figure, Result

_LINES_OF_MESSAGE = 7
# journald dates each line itself. On this clock it takes about a day for a million.
_FAST_CLOCK = (
    *("env", "LD_PRELOAD=/usr/$LIB/faketime/libfaketimeMT.so.1"),
    *("FAKETIME=-6d x5000", "FAKETIME_DONT_FAKE_MONOTONIC=1"),
)
# What is asked for, and how many timelines that must give.
_QUERIES = {
    "the oldest message": ("user1@example.net", 1),
    "an address in every message": ("busy@example.org", 10),
    "ten messages, far apart": ("rare@example.net", 10),
    "ten messages that wait since the log began": ("stuck@example.net", 10),
    "an address in no message": ("nobody@example.net", 0),
}


def trace(rig, plan):
    """trace in a log of a million lines: the journal, a file and a gzipped file"""
    count = max(1000, plan.scaled(1_000_000))
    with Lab() as lab:
        start_journal(lab, *_FAST_CLOCK)
        host = lab.host("a.test", main={"maillog_file": ""}, start=False)
        for place, fill in (("the journal", _journal), ("a file", _file), ("a .gz", _gzipped)):
            fill(_lines(count))
            for asked, (query, expected) in _QUERIES.items():
                taken = [_milliseconds(host, query, expected) for _ in range(plan.rounds)]
                figure = Figure(f"{count:,} lines in {place}", taken, " ms")
                yield Result(f"`trace` for {asked}", figure)


def _milliseconds(host, query, expected):
    began = time.monotonic()
    printed = host.cli("trace", query, "--json", check=False).stdout
    taken = 1000 * (time.monotonic() - began)
    messages = json.loads(printed)["messages"]
    assert len(messages) == expected, printed[:2000]
    assert all(len(message["events"]) == 2 for message in messages), printed[:2000]
    return taken


def _lines(count):
    chance, messages = random.Random(1), count // _LINES_OF_MESSAGE
    for number in range(messages):
        ours, theirs = (f"{chance.getrandbits(44):011X}" for _ in range(2))
        client = f"client.example.org[192.0.2.{number % 250}]"
        waits, is_rare = 2 <= number < 12, number % (messages // 10) == 0
        to = "stuck" if waits else "rare" if is_rare else f"user{number}"
        status = "deferred (timeout)" if waits else f"sent (250 2.0.0 Ok: queued as {theirs})"
        yield "smtpd", f"connect from {client}"
        yield "smtpd", f"{ours}: client={client}"
        yield "cleanup", f"{ours}: message-id=<{chance.getrandbits(96):x}@example.org>"
        yield "qmgr", f"{ours}: from=<busy@example.org>, size={number}, nrcpt=1 (queue active)"
        yield "smtpd", f"disconnect from {client} ehlo=1 mail=1 rcpt=1 data=1 quit=1 commands=5"
        relay = f"relay=mx.example.net[198.51.100.1]:25, delay={chance.random():.2f}"
        yield "smtp", f"{ours}: to=<{to}@example.net>, {relay}, dsn=2.0.0, status={status}"
        if not waits:
            yield "qmgr", f"{ours}: removed"


def _journal(lines):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.connect("/dev/log")
        for program, text in itertools.chain(lines, [("master", "the end")]):
            syslog.send(f"<22>postfix/{program}[4001]: {text}".encode())
    wait_for(lambda: "the end" in run("journalctl", "--facility=mail", "--lines=1"))


def _file(lines):
    stamp = datetime.now().astimezone().isoformat()
    with Path("/var/log/mail.log").open("w") as file:
        file.writelines(f"{stamp} mx postfix/{program}[4001]: {text}\n" for program, text in lines)


def _gzipped(lines):
    _file(lines)
    log = Path("/var/log/mail.log")
    log.with_name("mail.log.2.gz").write_bytes(gzip.compress(log.read_bytes(), 6))
    os.truncate(log, 0)
