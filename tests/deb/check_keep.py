"""`setup --keep` under systemd, against the ways in which panels write Postfix's files."""

import time

import pytest

from tests.deb.machine import SETTINGS
from tests.deb.steps import CONFIG, allow_the_lab, arrival, follow
from tests.lab import wait_for

pytestmark = pytest.mark.usefixtures("journal_after_a_failure")

# From templates, and renamed into place, as Proxmox Mail Gateway does.
REPLACE = """
    for name in main.cf master.cf; do
        cp /root/$name /etc/postfix/$name.new
        mv /etc/postfix/$name.new /etc/postfix/$name
    done
    postfix reload
"""
# Setting by setting, as ISPConfig does.
EDIT = """
    postconf -e 'transport_maps = inline:{c.test=smtp:}'
    sleep 1
    postconf -e smtpd_milters= non_smtpd_milters=
    sleep 1
    postconf -e smtpd_data_restrictions=reject_unauth_pipelining
    postfix reload
"""


def rewirings(machine):
    return machine.log().count("was rewritten; wired again: ")


def is_watching(machine):
    states = machine.sh("systemctl show --value -p SubState idmx-keep.path idmx-keep.service")
    return states.split()[0] == "waiting" and states.split()[1] in ("dead", "failed")


def assert_rewired_once(machine, peer, rewrite):
    before = rewirings(machine)
    machine.sh(rewrite)
    wait_for(lambda: rewirings(machine) > before and is_watching(machine), "the wiring", 60)
    assert rewirings(machine) == before + 1
    assert "need no change" in machine.sh("postfix-idmx setup --dry-run")
    assert arrival(machine, peer, "bob@b.test") == "IDMX"


def test_it_sets_up_and_then_watches(machine, peer):
    machine.sh("cp /etc/postfix/main.cf /etc/postfix/master.cf /root")
    follow(machine, "Install the package")
    peer.publish_records(machine.sh("postfix-idmx setup --keep", show=True))
    allow_the_lab(machine, peer)
    machine.sh("postfix-idmx key show; postfix-idmx discover b.test")
    assert machine.sh("systemd-analyze verify --man=no idmx-keep.path idmx-keep.service") == ""
    wait_for(lambda: is_watching(machine), "the first look to end")
    assert rewirings(machine) == 0


def test_files_that_are_replaced_are_wired_again_with_the_same_daemons(machine, peer):
    milter = machine.unit("milter", "MainPID")
    assert_rewired_once(machine, peer, REPLACE)
    assert machine.unit("milter", "MainPID") == milter


def test_a_series_of_edits_is_answered_once_and_kept(machine, peer):
    assert_rewired_once(machine, peer, EDIT)
    assert machine.sh("postconf -h transport_maps") == "inline:{c.test=smtp:},$idmx_routes\n"


def test_it_waits_for_a_writer_that_pauses_in_the_middle_of_a_file(machine, peer):
    slowly = """
        cp /root/master.cf /etc/postfix
        { head -n 20 /root/main.cf; sleep 8; tail -n +21 /root/main.cf; } >/etc/postfix/main.cf
        cmp /root/main.cf /etc/postfix/main.cf
    """
    assert_rewired_once(machine, peer, slowly)


def test_it_names_a_typo_and_keeps_watching_also_after_a_reboot(machine, peer):
    machine.sh(f"sed -i s/^allow_networks/alow_networks/ {CONFIG}; {REPLACE}")
    wait_for(lambda: "alow_networks" in machine.sh("journalctl -u idmx-keep"), "the cause")
    assert arrival(machine, peer, "bob@b.test") == "SMTP"
    machine.sh(f"sed -i s/^alow_networks/allow_networks/ {CONFIG}")
    machine.reboot()
    wait_for(lambda: "idmx" in machine.sh("postconf transport_maps"), "the wiring", 60)
    wait_for(lambda: is_watching(machine), "the look at boot to end", 60)
    assert_rewired_once(machine, peer, REPLACE)


def test_it_holds_back_from_a_program_that_undoes_each_of_its_edits(machine):
    def held_back():
        machine.sh(
            "if grep -q '^transport_maps.*idmx' /etc/postfix/main.cf; then sleep 3; "
            + REPLACE
            + "fi"
        )
        time.sleep(1)
        return "something keeps rewriting its files" in machine.log()

    wait_for(held_back, "the warning", 300)
    this_boot = machine.sh("journalctl -u idmx-keep.path -u idmx-keep.service").rpartition(
        "Started idmx-keep.path"
    )[2]
    assert this_boot.count("wired again") == 10


def test_undo_ends_it(machine):
    machine.sh("postfix-idmx setup; postfix-idmx setup --undo")
    assert machine.sh("systemctl is-enabled idmx-keep.path", check=False) == "disabled\n"
    active = machine.sh("systemctl is-active idmx-keep.path idmx-keep.service", check=False)
    assert active.split() == ["inactive", "inactive"]
    assert machine.sh(SETTINGS) == machine.stock_settings
