"""From the last release to this one by the changelog's steps, with mail flowing."""

import contextlib
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from idmx_milter.postfix.settings import files
from tests.lab import OUTSIDE, answers, wait_for
from tests.lab.namespace import run
from tests.lab.process import Daemon
from tests.lab.scene import Peers

CHECKOUT = Path(__file__).parents[2]
EXAMPLES = CHECKOUT / "postfix-examples" / "common"
RELEASED = "a4cc29f"
OLD_FILES = ("state/routes.lmdb", "queue/idmx/restart.lmdb", "queue/idmx/policy")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    tree = tmp_path_factory.mktemp("released")
    git = ["git", "-c", "safe.directory=*", "-C", CHECKOUT]
    archive = subprocess.run([*git, "archive", RELEASED], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASED}")
    run("tar", "-xC", tree, "idmx_milter", "policy_service", input=archive.stdout)
    return tree


@pytest.fixture(scope="module")
def peers(lab):
    return Peers(lab)


class Upgrade:
    """A host of the last release, with one message in doubt and one throttled."""

    def __init__(self, lab, peers, released, name):
        self.peers, self.domain = peers, peers.new_domain()
        self._installed = lab.directory / f"{name}-installed"
        self._installed.symlink_to(released)
        start = f"import sys; sys.path.insert(0, '{self._installed}')"
        main = "from idmx_milter.cli.main import main; sys.exit(main())"
        self.host = host = lab.host(
            f"{name}.test",
            sends=True,
            command=(sys.executable, "-c", f"{start}; {main}"),
            config={"testing": {"milter_grace": None, "longest_wait": None}},
        )
        assert all((host.directory / file).exists() for file in OLD_FILES)
        throttle = answers.problem(429, "rate_limited", {"retry-after": "3000"})
        self.unsure = lab.receiver(f"unsure-{name}.test", answers.hang_up, mx=peers.mx)
        self.busy = lab.receiver(f"busy-{name}.test", throttle, mx=peers.mx)
        self.in_doubt, self.throttled = map(self._hold, (self.unsure, self.busy))
        host.cli("discover", self.domain)
        self._numbers = itertools.count()

    def _hold(self, receiver):
        self.host.cli("discover", receiver.domain)
        tag = self.host.send(f"bob@{receiver.domain}", by="sendmail")
        wait_for(lambda: receiver.posts_of(tag), "the first attempt")
        return tag

    def replace_the_programs(self):
        host = self.host
        self._installed.unlink()
        self._installed.symlink_to(CHECKOUT)
        host.milter.stop()
        stand_in = Daemon(host.policy.command, host.directory / "stand-in.output")
        stand_in.start()
        printed = host.cli("setup", "--rewire").stdout
        host.milter.start()
        host.policy.stop()
        host.policy.start()
        assert stand_in.popen.wait(timeout=30) == 0
        return printed

    @contextlib.contextmanager
    def mail_flowing(self):
        """A refusal raises. Postfix is made to retry the held mail all the while."""
        host, stop, sent, received = self.host, threading.Event(), [], []

        def flow():
            while not stop.wait(0.3) and len(sent) < 500:
                address = f"user{next(self._numbers)}@{self.domain}"
                sent.append(host.send(address))
                received.append(host.send(f"bob@{host.domain}", sender=address, source=OUTSIDE))
                host.tool("postqueue", "-f")

        with ThreadPoolExecutor() as pool:
            flowing = pool.submit(flow)
            try:
                yield
                enough = len(received) + 3
                wait_for(lambda: len(received) >= enough or flowing.done(), "more mail")
            finally:
                stop.set()
        flowing.result()
        self.unsure.answers = [answers.accept]

        def only_the_throttled_is_left():
            host.tool("postqueue", "-f")
            waiting = {to["address"] for entry in host.queue() for to in entry["recipients"]}
            return waiting <= {f"bob@{self.busy.domain}"}

        wait_for(only_the_throttled_is_left, "the queue to empty", 120)
        self.peers.mx.drain()
        assert {len(list(self.peers.copies(tag))) for tag in sent} == {1}
        assert {len(host.mail(tag)) for tag in received} == {1}

    def assert_complete(self):
        host, mx = self.host, self.peers.mx
        assert mx.mail(self.in_doubt) + mx.mail(self.throttled) == []
        assert len({(p.key, bytes(p.body)) for p in self.unsure.posts_of(self.in_doubt)}) == 1
        assert len(self.busy.posts_of(self.throttled)) == 1
        assert [file for file in OLD_FILES if (host.directory / file).exists()] == []
        refused = [line for line in host.log_lines("reject:") if "postfix-idmx-trial@" not in line]
        assert not host.log_lines("status=bounced") + refused
        host.wait_for_border()
        tag = host.send(f"last@{self.domain}")
        wait_for(lambda: self.peers.receiver.posts_of(tag), "new mail to go by IDMX")


def test_a_host_that_setup_wired(lab, peers, released):
    upgrade = Upgrade(lab, peers, released, "pip")
    with upgrade.mail_flowing():
        assert "wired and reloaded" in upgrade.replace_the_programs()
    upgrade.assert_complete()


def test_a_host_wired_by_hand(lab, peers, released):
    upgrade = Upgrade(lab, peers, released, "hand")
    host = upgrade.host
    (host.config_dir / "idmx-setup.json").unlink()
    example = (EXAMPLES / "sending.master.cf").read_text()
    with upgrade.mail_flowing():
        with (host.config_dir / "master.cf").open("a") as master:
            master.write(example[example.index("\nidmx-rewrite ") :])
        host.postconf("-P", "qmgr/unix/rewrite_service_name=idmx-rewrite")
        maps = host.postconf("-h", "transport_maps")
        host.postconf(transport_maps=f"{maps}, $idmx_routes", idmx_routes="")
        host.begin_reload()

        assert "which is now empty" in upgrade.replace_the_programs()
        assert all((host.directory / file).exists() for file in OLD_FILES)
        host.send(f"bob@{host.domain}", sender=f"x@{upgrade.domain}", source=OUTSIDE)

        host.postconf(**files.parameters((EXAMPLES / "sending.main.cf").read_text()))
        host.postconf("-X", "rbl_reply_maps", "service_throttle_time", "idmx_domains")
        host.postconf("-X", "idmx_rewrites", "idmx_partial_rewrites")
        host.begin_reload()
        host.cli("setup", "--rewire")
    upgrade.assert_complete()
