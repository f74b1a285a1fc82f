"""What the commands advise is safe to follow, and what they claim is true."""

import functools
import re

import pytest

from idmx_milter.admin import accounts
from idmx_milter.admin.doctor.finding import Subject, completed
from idmx_milter.config.load import load_config
from idmx_milter.postfix.settings.instance import Postfix
from tests.lab.namespace import run


@pytest.fixture(scope="module")
def host(lab):
    host = lab.host("a.test", sends=True, start=False)
    host.postconf(virtual_mailbox_domains="a.test, b.test, c.test")
    host.cli("setup")
    return host


@pytest.fixture(scope="module")
def shared(lab):
    host = lab.host("one.test", start=False)
    host.postconf(virtual_mailbox_domains="one.test, two.test, three.test")
    host.cli("key", "new", "*")
    host.publish_records(host.cli("setup").stdout)
    return host


def doctor(host):
    return host.cli("doctor", check=False).stdout


def test_a_domain_under_the_shared_key_is_not_led_to_a_published_selector(shared):
    assert "key rotate '*'" in shared.cli("key", "rotate", "three.test", check=False).stderr
    taken = shared.cli("key", "new", "three.test", "--selector", "s1", check=False)
    assert "choose another name" in taken.stderr
    shared.cli("key", "new", "three.test")
    keys = shared.cli_json("key", "show", "three.test")["keys"]
    assert [(key["selector"], key["published"]) for key in keys] == [("own1", False), ("s1", True)]
    shared.publish_records(shared.cli("key", "show", "three.test").stdout)


def test_a_shared_rotation_is_finished_only_when_every_domain_has_moved(shared):
    printed = shared.cli("key", "rotate", "*").stdout
    assert "An hour after that, delete" not in printed
    shared.publish_records(re.search(r"(?m)^s2\._idmxkey\.one\.test.*", printed)[0])
    said = doctor(shared)
    assert "is not finished: the old key s1 still signs for two.test\n" in said
    assert "no longer signs" not in said
    shared.publish_records(printed)
    said = doctor(shared)
    assert 'the rotation of [signing."*"] is finished' in said
    assert re.search("table of three.test names .* do not delete that file", said)
    unlistable = shared.table("more", "/^four.test$/ ok", "regexp")
    shared.postconf(virtual_mailbox_domains=f"one.test, two.test, {unlistable}")
    said = doctor(shared)
    assert "is finished" not in said
    assert f"{unlistable} cannot be listed" in said
    assert "cannot be listed" in shared.cli("key", "rotate", "*", check=False).stderr


@pytest.mark.parametrize("command", ["setup", "doctor", "status"])
def test_a_hosted_domain_without_a_key_is_named(host, command):
    printed = host.cli(command, check=False).stdout
    assert "b.test, c.test" in printed
    assert "postfix-idmx key new b.test" in printed


@pytest.mark.parametrize(
    ("parameter", "cause"),
    [
        ("transport_maps", "no mail goes over IDMX: the queue manager does not ask"),
        ("smtpd_milters", "Postfix is not fully wired: smtpd_milters lacks our milter"),
    ],
)
def test_missing_wiring_is_in_the_verdicts(host, parameter, cause):
    assert host.cli("status").stdout.startswith("Sending is on.\n")
    before = host.postconf("-h", parameter)
    host.postconf(**{parameter: ""})
    status, said = host.cli("status").stdout, doctor(host)
    host.postconf(**{parameter: before})
    assert status.startswith(f"Sending is on, but {cause}")
    assert ("by SMTP, because the queue manager" in said) == (parameter == "transport_maps")
    assert ("IDMX is used for" in said) == (parameter != "transport_maps")


def look_up(table, subject):
    subject.postfix.lookup([table], ["key"], subject.settings.queue_directory)
    return []


@pytest.mark.parametrize("kind", ["regexp", "texthash", "hash", "lmdb"])
def test_the_remedy_for_a_table_that_only_root_may_read_works(host, kind):
    table = host.table(f"private-{kind}", "/key/ DUNNO", kind)
    for file in host.config_dir.glob(f"private-{kind}*"):
        file.chmod(0o600)
    postfix = Postfix(host.config_dir)
    subject = Subject(load_config(host.config_file), postfix, postfix.settings())
    # The lab has no account for the milter; this one is in the same group.
    check = ("postfix", completed, functools.partial(look_up, table), subject)
    [finding] = accounts.call_as(*check)
    assert "runs as postfix-idmx" in finding.mend
    run("sh", "-ec", finding.mend.splitlines()[-1])
    assert accounts.call_as(*check) == []


def test_setup_does_not_ask_for_the_endpoint_while_receiving_is_being_stopped(lab):
    host = lab.host("leaving.test", receives=True, start=False)
    host.configure(inbound={"pin_max_age": "0s"})
    printed = host.cli("setup").stdout
    assert "DNS needs these to receive" not in printed
    assert "delete these records" in printed
