import logging
import socket

from idmx_milter.runtime.maillog import MailLog


def test_a_log_daemon_that_does_not_read_stops_nothing_and_later_gets_every_line(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as reader:
        reader.bind(str(tmp_path / "log"))
        handler = MailLog("tag", "mx.a.test", tmp_path / "log")
        for number in range(2000):  # far more than the socket holds
            handler.handle(logging.makeLogRecord({"msg": number, "levelno": logging.INFO}))
        reader.settimeout(30)
        lines = [reader.recv(100).split()[-1] for _ in range(2000)]
    assert lines == [b"%d" % number for number in range(2000)]
