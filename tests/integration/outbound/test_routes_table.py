"""The routes table is the one file that can stop all mail. The daemons run unprivileged here."""

import os
import pwd
import shutil
import subprocess
import urllib.request

import pytest

from idmx_milter.admin.accounts import BRIDGE, SENDER
from tests.integration.outbound.helpers import one_request
from tests.lab import new_tag, wait_for
from tests.lab.answers import accept, hang_up
from tests.lab.stacks.lab import StackLab

PAGE = os.sysconf("SC_PAGE_SIZE")


def overwrite(path, start):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(path.stat().st_size - start))


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "cut in its header": lambda path: os.truncate(path, 100),
    "cut after its header": lambda path: os.truncate(path, 2 * PAGE),
    "zeroed": lambda path: overwrite(path, 0),
    "zeroed after its header": lambda path: overwrite(path, 2 * PAGE),
}


@pytest.fixture(scope="module")
def lab():
    with StackLab() as lab:
        yield lab


@pytest.fixture(scope="module")
def sender(lab):
    config = {"metrics": {"listen": "127.0.0.1:9464"}}
    return lab.host("a.test", sends=True, receives=True, config=config)


@pytest.fixture(scope="module")
def receiver(lab, sender):
    receiver = lab.receiver("b.test", mx=lab.outside)
    sender.cli("discover", "b.test")
    return receiver


@pytest.fixture
def table(sender, receiver):
    return sender.state_dir / "routes.lmdb"


def rebuilds(sender):
    return sender.milter.output().count("it was rebuilt from the stored routes")


def findings(sender):
    return " ".join(f["message"] for f in sender.cli_json("doctor")["findings"])


def bridge_refusal(sender):
    done = subprocess.run(sender.bridge.command, capture_output=True, text=True, timeout=60)
    assert done.returncode
    return done.stderr


def both_kinds_of_mail_flow(sender, receiver):
    other = sender.send(f"{new_tag()}@outside.test", by="sendmail")
    ours = sender.send(f"{new_tag()}@b.test", by="sendmail")
    sender.lab.outside.wait_for_mail(other, timeout=90)
    wait_for(lambda: receiver.posts_of(ours), "the message by IDMX", timeout=90)


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_milter_rebuilds_a_damaged_table(sender, receiver, table, damage):
    before = rebuilds(sender)
    DAMAGE[damage](table)
    wait_for(lambda: rebuilds(sender) > before, "the table to be rebuilt")
    assert sender.routes() == {"b.test"}
    both_kinds_of_mail_flow(sender, receiver)
    assert rebuilds(sender) == before + 1
    metrics = urllib.request.urlopen("http://127.0.0.1:9464/metrics").read().decode()
    assert f'idmx_state_files_replaced_total{{file="routes.lmdb"}} {before + 1}.0' in metrics


def test_doctor_finds_the_damage_and_setup_mends_it(sender, receiver, table):
    sender.milter.stop()
    DAMAGE["zeroed after its header"](table)
    assert "routes.lmdb is damaged, which stops all mail" in findings(sender)
    assert f"Rebuilt {table}" in sender.cli("setup").stdout
    assert sender.routes() == {"b.test"}
    assert table.owner() == SENDER
    sender.milter.start()
    assert "stops all mail" not in findings(sender)


def test_a_wipe_of_the_state_directory_loses_nothing(sender, receiver, table):
    receiver.answers = [hang_up]
    waiting = sender.send("bob@b.test")
    sender.wait_for_deferral("bob@b.test")
    with sender.milter.frozen(), sender.policy.frozen(), sender.bridge.frozen():
        for path in sender.state_dir.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    outbound = sender.state_dir / "outbound"
    wait_for(lambda: len(list(outbound.glob("*.replaced"))) == 3, "three files to be back")
    sender.wait_for_border()
    for name in ("idempotency.sqlite.replaced", "bridge.lock"):
        wait_for((sender.state_dir / "inbound" / name).exists, name)
    assert "another 'postfix-idmx bridge' is running" in bridge_refusal(sender)
    sender.milter.kill()
    sender.milter.start()
    receiver.answers = [accept]
    both_kinds_of_mail_flow(sender, receiver)
    sender.drain()
    assert one_request(receiver.posts_of(waiting))
    assert not sender.lab.outside.mail(waiting)
    assert "routes.lmdb was damaged (it is missing)" in findings(sender)


def test_a_wipe_while_the_daemons_are_down_is_mended_as_they_start(sender, receiver, table):
    sender.milter.stop()
    shutil.rmtree(sender.state_dir / "outbound")
    table.unlink()
    sender.milter.start()
    wait_for(table.exists, "a new table")
    sender.cli("discover", "b.test")
    sender.lab.outside.wait_for_mail(sender.send(f"{new_tag()}@outside.test"), timeout=90)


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


def test_other_mail_that_was_deferred_meanwhile_needs_no_flush_or_reload(sender, table):
    sender.milter.stop()
    table.unlink()
    sender.reload_postfix()  # so that trivial-rewrite starts without the table
    tag = sender.send("late@outside.test", by="sendmail")
    sender.wait_for_deferral("late@outside.test", "address resolver failure")
    sender.milter.start()
    sender.lab.outside.wait_for_mail(tag, timeout=120)
    assert sender.log_lines("lmdb:idmx/restart", "has changed -- restarting")


def test_a_resolver_that_the_damage_has_killed_is_soon_started_again(sender, receiver, table):
    sender.milter.stop()
    DAMAGE["cut after its header"](table)
    sender.reload_postfix()
    tag = sender.send("throttled@outside.test", by="sendmail")
    # By default master would try once a minute.
    wait_for(lambda: len(sender.log_lines("trivial-rewrite", "throttling")) > 2, timeout=50)
    sender.milter.start()
    sender.lab.outside.wait_for_mail(tag, timeout=120)


def is_taken(sender, address):
    with sender.smtp() as client:
        client.ehlo()
        client.mail("alice@a.test")
        return client.rcpt(address)[0] == 250


@pytest.mark.parametrize("fault", ["policy daemon down", "table deleted"])
def test_smtpd_does_not_go_on_refusing_an_address_that_it_once_failed_to_look_up(
    sender, table, fault
):
    daemon, domain = (sender.policy, "b.test") if "policy" in fault else (sender.milter, "c.test")
    sender.postconf("-F", "smtp/inet/process_limit=1")  # so that each try meets the same one
    sender.postconf(max_use=10_000)
    daemon.stop()
    if fault == "table deleted":
        table.unlink()
    sender.reload_postfix()
    address = f"{new_tag()}@{domain}"
    assert not is_taken(sender, address)
    daemon.start()
    wait_for(lambda: is_taken(sender, address), "the address to be taken")
