import time

from idmx_milter.postfix.border.record import edition_of, read_record
from tests.lab.waiting import wait_for


def record_file(host):
    return host.queue_dir / "idmx" / "border.json"


def wait_for_border(host, despite_backlog=False):
    def closed():
        record = read_record(record_file(host))
        return (
            record
            and record.edition == edition_of(host.config_dir)
            and record.since
            and record.since <= time.time()
            and record.backlog is not None
            and (despite_backlog or not record.backlog)
        )

    wait_for(closed, "the border to close")
