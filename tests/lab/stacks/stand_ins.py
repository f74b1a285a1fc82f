"""Stand-ins for programs that Debian does not have. Each speaks the real one's protocol."""

import contextlib
import re
import smtplib
import socketserver
import threading


def _serve(address, converse):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(ConnectionError):
                converse(self.rfile, self.wfile.write)

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True
        request_queue_size = 100

    server = Server(address, Handler)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    return server


def _blocks(lines, separator):
    """Lines of names and values, up to each empty line."""
    block = {}
    for line in lines:
        if text := line.decode(errors="replace").strip():
            name, _, value = text.partition(separator)
            block[name] = value
        else:
            yield block
            block = {}


def policy_service(address, decide=lambda request: "DUNNO"):
    def converse(lines, write):
        for request in _blocks(lines, "="):
            write(f"action={decide(request)}\n\n".encode())

    return _serve(address, converse)


def socketmap(address, look_up):
    """`look_up(table, key)` gives the value, or None."""

    def converse(stream, write):
        while length := b"".join(iter(lambda: stream.read(1).strip(b":"), b"")):
            table, _, key = stream.read(int(length) + 1)[:-1].decode().partition(" ")
            value = look_up(table, key)
            reply = (f"OK {value}" if value else "NOTFOUND ").encode()
            write(b"%d:%s," % (len(reply), reply))

    return _serve(address, converse)


def tcp_table(address, value):
    def converse(lines, write):
        for _ in lines:
            write(f"200 {value}\n".encode())

    return _serve(address, converse)


def nginx_auth(address, decide):
    """For nginx's auth_http: `decide` turns the request's header fields into the reply's."""

    def converse(lines, write):
        for request in _blocks(lines, ": "):
            fields = "".join(f"{name}: {value}\r\n" for name, value in decide(request).items())
            write(f"HTTP/1.0 200 OK\r\n{fields}\r\n".encode())
            return

    return _serve(address, converse)


def relay(address, connect, lmtp=False):
    """Takes a whole message, then hands it to `connect(recipient)`, an smtplib client.

    It offers neither XFORWARD nor DSN, so the next server learns only sender and recipients.
    """

    def hand_on(sender, recipients, message):
        try:
            with connect(recipients[0]) as client:
                refused = client.sendmail(sender, recipients, message)
        except smtplib.SMTPRecipientsRefused as error:
            refused = error.recipients
        except smtplib.SMTPResponseException as error:
            refused = {None: (error.smtp_code, error.smtp_error)}
        except OSError as error:
            refused = {None: (451, str(error).encode())}
        code, text = next(iter(refused.values()), (250, b"OK"))
        return b"%d %s\r\n" % (code, text.replace(b"\n", b" "))

    def converse(lines, write):
        write(b"220 stand-in\r\n")
        for line in lines:
            verb, reply = line[:4].upper(), b"250 OK\r\n"
            if verb in (b"EHLO", b"LHLO"):
                reply = b"250-stand-in\r\n250 8BITMIME\r\n"
            elif verb == b"MAIL":
                sender, recipients = re.search("<(.*)>", line.decode())[1], []
            elif verb == b"RCPT":
                recipients.append(re.search("<(.*)>", line.decode())[1])
            elif verb == b"DATA":
                write(b"354 Go on\r\n")
                message = bytearray()
                while (text := lines.readline()) != b".\r\n":
                    if not text:
                        return
                    message += text.removeprefix(b".")
                groups = [[recipient] for recipient in recipients] if lmtp else [recipients]
                reply = b"".join(hand_on(sender, group, bytes(message)) for group in groups)
            elif verb == b"QUIT":
                reply = b"221 Bye\r\n"
            write(reply)

    return _serve(address, converse)
