"""Third parties that an operator may have put into Postfix: a milter and an SMTP filter."""

import socket
import socketserver
import struct
import threading

ADD_HEADERS, ADD_RECIPIENTS, REMOVE_RECIPIENTS, QUARANTINE, CHANGE_SENDER = 1, 4, 8, 0x20, 0x40
# Where `start_smtp_filter` hands mail back, as a line of master.cf.
REINJECTION = (
    "127.0.0.1:10025 inet n - y - - smtpd"
    " -o content_filter= -o smtpd_proxy_filter= -o smtpd_tls_security_level=none"
)


def _serve(lab, handle, port=0):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            handle(self.rfile, self.wfile)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", port), Handler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    lab.on_exit(server.server_close)
    lab.on_exit(server.shutdown)
    return server.server_address[1]


def start_milter(lab, actions, *requests):
    """Makes `requests`, such as b"q" + reason, at each end of message. Returns its name."""

    def handle(commands, replies):
        def reply(*packets):
            replies.write(b"".join(struct.pack("!I", len(packet)) + packet for packet in packets))

        while length := commands.read(4):
            command = commands.read(int.from_bytes(length))[:1]
            if command == b"O":
                reply(b"O" + struct.pack("!III", 6, actions, 0))
            elif command == b"E":
                reply(*(request + b"\0" for request in requests), b"c")
            elif command not in b"DAQK":
                reply(b"c")

    return f"inet:127.0.0.1:{_serve(lab, handle)}"


def start_smtp_filter(lab):
    """On port 10024. Passes each session on, XFORWARD too, and adds `X-Scanned`."""

    def handle(client_lines, to_client):
        with (
            socket.create_connection(("127.0.0.1", 10025)) as server,
            server.makefile("rb") as server_lines,
        ):

            def pass_reply():
                while (line := server_lines.readline())[3:4] == b"-":
                    to_client.write(line)
                to_client.write(line)
                return line

            pass_reply()
            for command in client_lines:
                server.sendall(command)
                if pass_reply().startswith(b"354"):
                    content = b"".join(iter(client_lines.readline, b".\r\n"))
                    server.sendall(b"X-Scanned: yes\r\n" + content + b".\r\n")
                    pass_reply()

    _serve(lab, handle, 10024)
