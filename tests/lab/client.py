"""A signing IDMX client that can also get things wrong. It shares no code with the product."""

import base64
import contextlib
import hashlib
import json
import secrets
import socket
import ssl
import time
from dataclasses import dataclass, field

import h2.config
import h2.connection
import h2.events
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.lab.lab import OUTSIDE
from tests.lab.mail import compose, new_tag

COVERED = (
    *("@method", "@authority", "@path"),
    *("content-digest", "content-type", "content-length", "idempotency-key"),
)


def b64(data):
    return base64.b64encode(data).decode()


def multipart(envelope, message, boundary=b"lab-boundary"):
    document = envelope if isinstance(envelope, bytes) else json.dumps(envelope).encode()
    return (
        b"--%s\r\nContent-Type: application/json\r\n\r\n%s\r\n" % (boundary, document)
        + b"--%s\r\nContent-Type: message/rfc822\r\n\r\n%s\r\n" % (boundary, message)
        + b"--%s--\r\n" % boundary
    )


@dataclass
class Post:
    headers: dict
    body: bytes = b""
    tag: str = ""


@dataclass
class Response:
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    ended: bool = False

    @property
    def status(self):
        """None if the stream was reset without an answer."""
        return int(self.headers[":status"]) if self.headers else None

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def refusal(self):
        return self.status, self.json.get("code")

    @property
    def results(self):
        """For each recipient `accepted`, or the status and the problem's identifier."""
        assert self.status == 200, self.body
        return [
            f"{entry['status']} {entry['problem']['type'].rpartition('/')[2]}"
            if "problem" in entry
            else entry["status"]
            for entry in self.json["results"]
        ]


class Connection:
    """Blocking HTTP/2. `begin`, `write` and `response` take a request step by step."""

    def __init__(self, lab, host, source=OUTSIDE, address=None, port=443, tls=True):
        self.socket = socket.create_connection((address or host.address, port), 60, (source, 0))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if tls:
            context = ssl.create_default_context(cafile=lab.ca.certificate)
            context.set_alpn_protocols(["h2"])
            self.socket = context.wrap_socket(self.socket, server_hostname=host.idmx_host)
        self._authority = host.idmx_host
        self._h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="latin-1"))
        self._h2.initiate_connection()
        self._responses = {}
        self._told_to_go = False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def request(self, method, path, headers=None):
        target = {":method": method, ":scheme": "https", ":authority": self._authority}
        return self.send(Post(target | {":path": path} | (headers or {})))

    def send(self, post):
        stream = self.begin(post)
        self.write(stream, post.body, end=True)
        return self.response(stream)

    def begin(self, post):
        stream = self._h2.get_next_available_stream_id()
        self._responses[stream] = Response()
        self._h2.send_headers(stream, list(post.headers.items()))
        self._flush()
        return stream

    def write(self, stream, data, end=False):
        """Stops early if the server answers early."""
        data, response = memoryview(data), self._responses[stream]
        while not response.ended:
            window = self._h2.local_flow_control_window(stream)
            room = min(window, 16384)  # the frames of most clients, which cost the most memory
            if data and not room:
                self._read()
                continue
            self._h2.send_data(stream, bytes(data[:room]), end and len(data) <= room)
            self._flush()
            if not (data := data[room:]):
                return

    def reset(self, stream, error):
        self._h2.reset_stream(stream, error)
        self._flush()

    def response(self, stream):
        while not self._responses[stream].ended:
            self._read()
        return self._responses[stream]

    def answered(self, streams):
        """Waits for the first answer on any of the streams."""
        while not (done := [self._responses[s] for s in streams if self._responses[s].ended]):
            self._read()
        return done[0]

    def wait_for_close(self):
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            while self.socket.recv(1 << 16):
                pass

    def wait_for_goaway(self):
        while not self._told_to_go:
            self._read()

    def _flush(self):
        self.socket.sendall(self._h2.data_to_send())

    def _read(self):
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionError("the server closed the connection")
        self._h2.incoming_buffer.add_data(data)
        self._h2.incoming_buffer.max_frame_size = self._h2.max_inbound_frame_size
        for frame in self._h2.incoming_buffer:
            if frame.type == 7:  # h2 takes GOAWAY for the end, though open streams may finish
                self._told_to_go = True
                continue
            for event in self._h2._receive_frame(frame):
                self._note(event)
        with contextlib.suppress(OSError):  # it may have closed after its last answer
            self._flush()

    def _note(self, event):
        response = self._responses.get(getattr(event, "stream_id", None))
        if isinstance(event, h2.events.ResponseReceived):
            response.headers = dict(event.headers)
        elif isinstance(event, h2.events.DataReceived):
            response.body += event.data
            self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
            response.ended = True


class Sender:
    """A domain with a signing key, which it publishes unless told not to."""

    def __init__(self, lab, domain, selector="s1", publish=True):
        self.lab, self.domain = lab, domain
        self.key = Ed25519PrivateKey.generate()
        self.key_name = f"{selector}._idmxkey.{domain}"
        self.record = f"v=IDMX1; k=ed25519; p={b64(self.key.public_key().public_bytes_raw())}"
        if publish:
            lab.dns.set(self.key_name, "TXT", f'"{self.record}"')

    def post(self, host, to=("bob",), sender="alice", message=None, text=b"Hello.\r\n", **options):
        """A signed delivery. A name without @ is completed; a `sender` of None is null."""
        tag = new_tag()
        if sender is not None and "@" not in sender:
            sender = f"{sender}@{self.domain}"
        envelope = {"from": sender, "to": [n if "@" in n else f"{n}@{host.domain}" for n in to]}
        if message is None:
            message = compose(sender, tag, text, options.pop("fields", b""))
        post = self.sign(
            host, multipart(envelope, message.replace(b"<TAG>", tag.encode())), **options
        )
        post.tag = tag
        return post

    def sign(self, host, body, headers=None, covered=COVERED, age=0, label="idmx", parameters=""):
        """`headers` replace the usual ones before signing; None removes one."""
        usual = {
            ":method": "POST",
            ":scheme": "https",
            ":authority": host.idmx_host,
            ":path": "/v1/messages",
            "content-digest": f"sha-256=:{b64(hashlib.sha256(body).digest())}:",
            "content-type": "multipart/mixed; boundary=lab-boundary",
            "content-length": str(len(body)),
            "idempotency-key": secrets.token_hex(16),
        }
        fields = {name: v for name, v in (usual | (headers or {})).items() if v is not None}
        names = " ".join(f'"{name}"' for name in covered)
        described = (
            f'({names});created={int(time.time()) - age};keyid="{self.key_name}"'
            f';alg="ed25519";tag="idmx-v1"{parameters}'
        )
        base = "".join(f'"{name}": {fields.get(name.replace("@", ":"))}\n' for name in covered)
        signature = self.key.sign(f'{base}"@signature-params": {described}'.encode())
        fields["signature-input"] = f"{label}={described}"
        fields["signature"] = f"{label}=:{b64(signature)}:"
        return Post(fields, body)

    def send(self, host, post, **connection):
        with Connection(self.lab, host, **connection) as link:
            return link.send(post)

    def deliver(self, host, *arguments, **options):
        """Makes a delivery and sends it. Returns the results and the message's tag."""
        post = self.post(host, *arguments, **options)
        return self.send(host, post).results, post.tag
