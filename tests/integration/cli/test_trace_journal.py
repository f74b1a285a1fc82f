"""`trace` and `send` on a host that logs to a real journal, as a stock Debian does."""

import os
from pathlib import Path

import pytest

from idmx_milter.admin.trace.journal import Journal
from tests.lab import wait_for
from tests.lab.journal import start_journal
from tests.lab.namespace import run


@pytest.fixture(scope="module")
def host(lab):
    start_journal(lab)
    host = lab.host("a.test", sends=True, main={"maillog_file": ""}, start=False)
    host.log = lambda: run("journalctl", "--quiet", "--facility=mail")
    host.start()
    return host


def test_both_commands_read_the_journal_and_not_a_file_that_was_left_over(lab, host):
    lab.host("mx.test")
    lab.receiver("good.test")
    Path("/var/log/mail.log").write_text("Jan  1 00:00:00 mx postfix/master[1]: terminating\n")
    os.utime("/var/log/mail.log", (1, 1))
    sent = host.cli_json("send", "--from", "alice@a.test", "--to", "bob@mx.test")
    assert (sent["outcome"], "queued as" in sent["answer"]) == ("delivered", True)
    host.cli("discover", "good.test")
    host.submit("Bob+x@good.test", b"Message-ID: <\xff(@a.test>\r\n\r\n")
    wait_for(lambda: "accepted over IDMX" in host.log())
    report = host.cli_json("trace", "alice@a.test")
    results = [(r["address"], r["outcome"]) for m in report["messages"] for r in m["recipients"]]
    assert results == [("bob@mx.test", "delivered"), ("Bob+x@good.test", "delivered")]
    assert report["log"] == "the journal"
    assert len(host.cli_json("trace", "bob+X@good.test")["messages"]) == 1
    assert host.cli_json("trace", "alice@a.test", "--last", "1")["more"]
    assert "Nothing about" in host.cli("trace", "never@a.test", check=False).stdout


def test_more_words_than_journalctl_takes_are_found(host):
    words = [f"{number:060}" for number in range(1000)]
    [line] = Journal("journalctl", 0).find([*words, "Daemon Started"])
    assert line.program == "postfix/master"
