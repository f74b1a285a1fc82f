"""Which mail is ours to sign, and since when the lack of a mark shows that."""

import asyncio
import os
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.load import parse_config
from idmx_milter.outbound import border_watch
from idmx_milter.outbound.message.content import MessageContent
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.outbound.trust import Trust
from idmx_milter.postfix.border import backlog, record, rule
from idmx_milter.postfix.queue import Queued
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import Settings

SERVICES = (
    "64025 inet n - y - - smtpd",
    "cleanup unix n - y - 0 cleanup",
    "showq unix n - y - - showq",
)
RULE = rule.rule_text(())


class Snapshot:
    postfix_uid = 100
    header_checks_are_newer = False

    def __init__(self, directory, main):
        self.settings = self.routing = Settings(main, tuple(map(Service.parse, SERVICES)))
        self.postfix = SimpleNamespace(config_dir=directory)

    def lookup(self, tables, keys):
        return {}


class Host:
    """Postfix's files and queue, and a clock that moves only when someone sleeps."""

    def __init__(self, directory, monkeypatch):
        self.directory, self.now, self.queue, self.sessions = directory, 1e9, [], frozenset()
        clock = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now, sleep=self.sleep)
        for module in (border_watch, record):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(backlog, "list_queue", lambda _: self.queue)
        monkeypatch.setattr(record, "open_sessions", lambda _: self.sessions)
        (directory / "idmx").mkdir()
        (directory / "master.cf").touch()
        self.main = {
            "queue_directory": str(directory),
            "myhostname": "mx.a.test",
            "mydestination": "a.test",
            "showq_service_name": "showq",
            rule.RULE: RULE,
        }
        self.edit(smtpd_data_restrictions=RULE)

    def sleep(self, seconds):
        self.now += seconds

    def edit(self, **main):
        self.main = self.main | main
        (path := self.directory / "main.cf").write_text(str(self.main))
        self.sleep(0.01)
        os.utime(path, (self.now, self.now))
        self.snapshot = Snapshot(self.directory, self.main)

    async def current(self):
        return self.snapshot

    def start(self):
        config = parse_config(f'state_dir = "{self.directory}"', Path("config.toml"))
        self.trust = Trust(LiveConfig(config), self)

    def run(self, seconds):
        for _ in range(seconds):
            asyncio.run(self.trust.watch())
            self.sleep(1)

    def received(self, by="mx.a.test", age=0):
        return f"Received: by {by} (Postfix) id 1; {formatdate(self.now - age)}"

    def signs(self, *fields, sender="alice@a.test", to="bob@b.test", begun=False):
        content = MessageContent(self.directory)
        content.feed("".join(f"{field}\r\n" for field in [*fields, ""]).encode())
        address = Address.parse(sender) if sender else None
        mail = Mail.read(address, content, self.snapshot, submission_id="", queued=True)
        return not asyncio.run(self.trust.objection(mail, begun, [Address.parse(to)]))


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


def test_marked_mail_is_signed_only_with_a_forwarders_sender(host):
    host.start()
    senders = ("alice@a.test", "", "team-bounces@a.test")
    mark = "X-IDMX-Outside: forwardable"
    assert all(host.signs(host.received(), sender=sender) for sender in senders)
    assert [host.signs(mark, sender=s, begun=True) for s in senders] == [False, False, True]


def test_mail_is_old_by_our_own_dates_to_the_second(host):
    old = host.received()
    host.start()
    assert not host.signs(old)
    assert not host.signs(host.received(), old, host.received(age=-999))
    assert host.signs(old, begun=True)
    assert host.signs(host.received(), host.received("laptop.a.test", age=999))


def test_a_gap_makes_all_earlier_mail_old(host):
    host.start()
    host.edit(smtpd_data_restrictions="")
    assert not host.signs(during := host.received())
    host.edit(smtpd_data_restrictions=RULE)
    assert not host.signs(host.received())
    host.run(2)
    assert (host.signs(during), host.signs(host.received())) == (False, True)


def test_edits_that_were_watched_and_a_restart_change_nothing(host):
    host.start()
    queued = host.received()
    host.edit(biff="no")
    assert host.signs(queued)
    host.run(1)
    (host.directory / "main.cf").chmod(0o600)
    host.sleep(3600)
    host.start()
    assert host.signs(queued)


@pytest.mark.parametrize("restarts", [False, True])
def test_the_rule_may_have_been_out_while_nobody_watched(host, restarts):
    host.start()
    host.edit(smtpd_data_restrictions="")
    during = host.received()
    host.sleep(60)
    host.edit(smtpd_data_restrictions=RULE)
    if restarts:
        host.start()
    host.run(2)
    assert (host.signs(during), host.signs(host.received())) == (False, True)


def test_only_sessions_from_before_the_rule_delay_signing(host):
    host.sessions = frozenset(["old"])
    host.start()
    host.run(60)
    assert not host.signs(late := host.received())
    host.sessions = frozenset(["new"])
    host.run(1)
    assert (host.signs(late), host.signs(host.received())) == (False, True)


def test_a_clock_that_is_set_back_does_not_stop_signing(host):
    host.start()
    host.sleep(-86_400)
    host.run(1)
    assert host.signs(host.received())


def test_undated_mail_is_known_by_its_addresses_until_it_has_left(host):
    host.edit(header_checks="regexp:/checks")
    host.queue = [
        Queued("1", "deferred", "alice@a.test", 0, [("Zoe@b.test", "")]),
        Queued("2", "hold", "MAILER-DAEMON", 0, [("forward@a.test", "")]),
    ]
    host.start()
    assert not host.signs()
    host.run(1)
    assert (host.signs(), host.signs(to="zoe@b.test"), host.signs(sender="")) == (
        True,
        False,
        False,
    )
    del host.queue[0]
    host.run(6)
    assert (host.signs(to="zoe@b.test"), host.signs(sender="")) == (True, False)
