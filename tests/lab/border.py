from idmx_milter.postfix.border.watch import read_record
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from tests.lab.waiting import wait_for


def wait_for_border(host):
    snapshot = PostfixSnapshot(Postfix(host.config_dir))

    def closed():
        record = read_record(host.state_dir / "outbound", snapshot)
        return record and not record.backlog

    wait_for(closed, "the border to close")
