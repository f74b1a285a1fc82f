"""Without our daemons or our files, Postfix carries on by SMTP."""

import shutil
import signal
import time

import pytest

from tests.lab import OUTSIDE, answers, new_tag, wait_for
from tests.lab.namespace import run
from tests.lab.scene import LOCAL, MILTER, SMTP, TRANSPORT


@pytest.fixture(autouse=True)
def _daemons_run_again(host):
    yield
    if not (host.queue_dir / "idmx").exists():
        host.cli("setup")
    for daemon in host.daemons:
        if not daemon.running:  # over the socket files that they left
            daemon.start()


def assert_all_mail_flows(scene, peer):
    """Each time to a new address, since the queue manager reuses its last answer."""
    for by in ("submit", "sendmail"):
        assert scene.way(f"{new_tag()}@{peer}", by=by) == SMTP
        assert scene.way(f"{new_tag()}@plain.test", by=by) == SMTP
    for sender in ("carol@plain.test", f"{new_tag()}@{peer}"):
        assert scene.way("bob@a.test", source=OUTSIDE, sender=sender) == LOCAL


def delete_our_files(host):
    for directory in (host.state_dir, host.queue_dir / "idmx"):
        shutil.rmtree(directory)


def test_all_mail_flows_with_our_processes_killed_and_our_files_deleted(scene, host, peer):
    for daemon in host.daemons:
        daemon.kill()
    assert_all_mail_flows(scene, peer)
    delete_our_files(host)
    assert_all_mail_flows(scene, peer)
    host.stop_postfix()  # as after a restore of /etc alone, or in a stock image
    host.start_postfix()
    assert_all_mail_flows(scene, peer)
    assert not host.log_lines("status=deferred") + host.log_lines("reject:")


def test_daemons_whose_sockets_are_deleted_end(scene, host, domain):
    shutil.rmtree(host.queue_dir / "idmx")
    assert [daemon.popen.wait(timeout=60) for daemon in host.daemons] == [1, 1]
    assert_all_mail_flows(scene, domain)


def test_a_restart_of_the_policy_daemon_refuses_and_defers_nothing(scene, host, domain):
    host.policy.stop()
    assert_all_mail_flows(scene, domain)
    host.policy.start()
    assert scene.way(f"{new_tag()}@{domain}", by="sendmail") == TRANSPORT
    assert scene.way(f"{new_tag()}@{domain}") == MILTER


def test_while_the_policy_daemon_is_down_mail_in_doubt_is_not_woken(scene, host, domain):
    with scene.configured(testing={"first_retry": "4s"}):
        with scene.answering(answers.hang_up):
            tag = host.send(f"bob@{domain}")
            host.wait_for_deferral(f"bob@{domain}")
            host.policy.kill()
        time.sleep(6)  # nothing may happen, although its retry falls due
        host.policy.start()
        scene.drain()
    assert not scene.mx.mail(tag)


def test_mail_waits_for_a_milter_that_restarts(scene, host, domain):
    host.milter.kill()
    tag = host.send(f"waits@{domain}", by="sendmail")
    host.wait_for_deferral(f"waits@{domain}")
    host.milter.start()
    assert scene.ways(tag) == {f"waits@{domain}": TRANSPORT}


@pytest.mark.parametrize("restarted", [False, True])
def test_a_dead_milter_holds_only_mail_in_doubt_and_only_for_the_window(
    scene, host, domain, restarted
):
    host.cli("discover", other := scene.new_domain())
    scene.wait_for_route(other)
    with scene.configured(testing={"milter_grace": "0s"}), scene.answering(answers.hang_up):
        doubtful = host.send(f"bob@{domain}")
        host.wait_for_deferral(f"bob@{domain}")
        host.milter.kill()
        if restarted:
            host.policy.stop()
            host.policy.start()
        wait_for(lambda: other not in host.routes(), "the other routes to end")
        host.reload_postfix()
        scene.mx.wait_for_mail(host.send([f"carol@{domain}", f"carol@{other}"]), 2)
        host.tool("postqueue", "-f")
        host.wait_for_deferral(f"bob@{domain}", "connect to")
        assert not scene.mx.mail(doubtful)
        assert host.configure(testing={"fallback_window": "0.1s"})
        wait_for(lambda: not host.routes(), "the window to end")
        host.reload_postfix()
        host.tool("postqueue", "-f")
        scene.mx.wait_for_mail(doubtful)


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_mail_in_doubt_stays_routed_when_the_state_disk_is_read_only(scene, host, domain, end):
    with scene.answering(answers.hang_up):
        tag = host.send(f"bob@{domain}")
        host.wait_for_deferral(f"bob@{domain}")
        getattr(host.milter, end)()
    host.policy.stop()
    run("mount", "--bind", "-o", "ro", host.state_dir, host.state_dir)
    try:
        host.policy.start()
        assert domain in host.routes()
    finally:
        run("umount", "--lazy", host.state_dir)
    host.milter.start()
    scene.drain()
    assert not scene.mx.mail(tag)


def test_a_link_that_is_deleted_is_made_again(scene, host, domain):
    (lane := host.queue_dir / "idmx/to" / domain).unlink()
    wait_for(lane.exists)
    assert scene.way(f"bob@{domain}", by="sendmail") == TRANSPORT


def test_a_frozen_milter_is_passed_over_and_ends_itself(scene, host):
    host.milter.signal(signal.SIGSTOP)
    outbound = host.send("bob@plain.test", by="sendmail")
    with host.smtp(OUTSIDE) as client:  # greeted once our timeout is over
        assert not client.sendmail("carol@plain.test", "bob@a.test", b"\r\nIn.")
    assert scene.ways(outbound) == {"bob@plain.test": SMTP}
    assert host.milter.popen.wait(timeout=60) == -signal.SIGKILL


def test_a_frozen_policy_daemon_stops_no_mail_and_ends_itself(scene, host, domain):
    host.policy.signal(signal.SIGSTOP)
    assert scene.way(f"{new_tag()}@{domain}", by="sendmail") == SMTP
    assert host.policy.popen.wait(timeout=60) == -signal.SIGKILL


@pytest.mark.parametrize("option", ["smtpd_milters=", "receive_override_options=no_milters"])
def test_a_port_without_our_milter_finds_idmx_all_the_same(scene, host, option):
    domain = scene.new_domain()
    with scene.changed(overrides=[f"smtp/inet/{option}"]):
        assert scene.way(f"first@{domain}") == SMTP
        scene.wait_for_route(domain)
        assert scene.way(f"second@{domain}") == TRANSPORT
