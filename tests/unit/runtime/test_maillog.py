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


def log(handler, *lines):
    for line in lines:
        handler.handle(logging.makeLogRecord({"msg": line, "levelno": logging.INFO}))


def test_a_log_daemon_with_a_stream_socket_gets_every_line_also_after_its_restart(tmp_path):
    handler = MailLog("tag", "mx.a.test", tmp_path / "log")
    for _ in range(2):
        (tmp_path / "log").unlink(missing_ok=True)
        with socket.create_server(str(tmp_path / "log"), family=socket.AF_UNIX) as server:
            server.settimeout(30)
            log(handler, *range(2000))
            with server.accept()[0] as reader:
                reader.settimeout(30)
                received = b""
                while received.count(b"\0") < 2000:
                    received += reader.recv(65536)
        lines = [line.split()[-1] for line in received.split(b"\0")[:-1]]
        assert lines == [b"%d" % number for number in range(2000)]


def test_a_line_that_no_log_daemon_takes_is_passed_on(tmp_path):
    passed_on = []
    log(MailLog("tag", "mx.a.test", tmp_path / "log", passed_on.append), "started")
    assert passed_on == [b"tag: started\n"]
