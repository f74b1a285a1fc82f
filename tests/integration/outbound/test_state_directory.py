"""The state directory is wiped. The daemons run unprivileged here."""

import os
import pwd
import shutil
import subprocess

import pytest

from idmx_milter.admin.accounts import BRIDGE, SENDER
from tests.integration.outbound.helpers import one_request
from tests.lab import new_tag, wait_for
from tests.lab.answers import accept, hang_up
from tests.lab.stacks.lab import StackLab


@pytest.fixture(scope="module")
def lab():
    with StackLab() as lab:
        yield lab


@pytest.fixture(scope="module")
def sender(lab):
    return lab.host("a.test", sends=True, receives=True)


@pytest.fixture(scope="module")
def receiver(lab, sender):
    receiver = lab.receiver("b.test", mx=lab.outside)
    sender.cli("discover", "b.test")
    return receiver


def bridge_refusal(sender):
    done = subprocess.run(sender.bridge.command, capture_output=True, text=True, timeout=60)
    assert done.returncode
    return done.stderr


def both_kinds_of_mail_flow(sender, receiver):
    other = sender.send(f"{new_tag()}@outside.test", by="sendmail")
    ours = sender.send(f"{new_tag()}@b.test", by="sendmail")
    sender.lab.outside.wait_for_mail(other, timeout=90)
    wait_for(lambda: receiver.posts_of(ours), "the message by IDMX", timeout=90)


def wipe(sender):
    for path in sender.state_dir.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("running", [True, False])
def test_a_wipe_neither_loses_nor_doubles_mail_in_doubt(sender, receiver, running):
    receiver.answers = [hang_up]
    waiting = sender.send("bob@b.test", by="sendmail")
    sender.wait_for_deferral("bob@b.test")
    if running:
        with sender.milter.frozen(), sender.bridge.frozen():
            wipe(sender)
        outbound = sender.state_dir / "outbound"
        wait_for(lambda: len(list(outbound.glob("*.replaced"))) == 2, "both files to be back")
        wait_for((sender.state_dir / "inbound/bridge.lock").exists, "the bridge's lock")
        assert "another 'postfix-idmx bridge' is running" in bridge_refusal(sender)
    else:
        sender.milter.stop()
        shutil.rmtree(sender.state_dir / "outbound")
        sender.milter.start()
    receiver.answers = [accept]
    both_kinds_of_mail_flow(sender, receiver)
    sender.tool("postqueue", "-f")
    sender.drain()
    assert one_request(receiver.posts_of(waiting))
    assert not sender.lab.outside.mail(waiting)


def test_the_sender_cannot_replace_the_directory_of_the_bridge(sender):
    def as_sender(*command):
        account = pwd.getpwnam(SENDER)
        groups = os.getgrouplist(SENDER, account.pw_gid)
        options = {"user": SENDER, "group": SENDER, "extra_groups": groups, "capture_output": True}
        return subprocess.run(command, **options).returncode == 0

    inbound = sender.state_dir / "inbound"
    sender.bridge.stop()
    assert not as_sender("mv", inbound, sender.state_dir / "taken")
    shutil.rmtree(inbound)
    assert as_sender("mkdir", "-m", "777", inbound, inbound / "planted")
    assert "is not a directory of this user" in bridge_refusal(sender)
    sender.cli("setup")
    assert (inbound.owner(), list(inbound.iterdir())) == (BRIDGE, [])
    sender.bridge.start()
