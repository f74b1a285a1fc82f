"""Signing and verifying requests (RFC 9421; signing §2, §3, §7)."""

import base64
import functools
import re
from dataclasses import dataclass
from typing import Any

import http_sf
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from idmx_milter.protocol.components import Components, RequestHead
from idmx_milter.protocol.digest import format_digest, parse_digest
from idmx_milter.protocol.key_id import KeyId
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.text import sanitize

MESSAGES_PATH = "/v1/messages"
TAG = "idmx-v1"
MAX_CLOCK_SKEW = 300
COVERED = (
    "@method",
    "@authority",
    "@path",
    "content-digest",
    "content-type",
    "content-length",
    "idempotency-key",
)
# The two fields as senders write them. http_sf, which reads any other form, is much slower.
_USUAL_DIGEST = re.compile(r"sha-256=:([A-Za-z0-9+/]{43}=):")
_USUAL_SIGNATURE = re.compile(r"([a-z][a-z0-9]*)=:([A-Za-z0-9+/]{86}==):")


class SignatureError(ValueError):
    """The request earns `invalid_signature`."""


@dataclass(frozen=True, slots=True)
class Content:
    """What a signature says of a request body. It is the same in every retry."""

    content_type: str
    length: int
    sha256: bytes
    idempotency_key: str


@dataclass(frozen=True, slots=True)
class Signer:
    key_id: KeyId
    key: Ed25519PrivateKey

    def sign(self, authority: str, content: Content, created: int) -> dict[str, str]:
        """All header fields of a POST of `content` to `authority`."""
        fields = {
            "content-digest": format_digest(content.sha256),
            "content-type": content.content_type,
            "content-length": str(content.length),
            "idempotency-key": content.idempotency_key,
        }
        values = ("POST", authority, MESSAGES_PATH, *fields.values())
        parameters = f'created={created};keyid="{self.key_id}";alg="ed25519";tag="{TAG}"'
        return fields | sign_components(
            self.key, dict(zip(COVERED, values, strict=True)), parameters
        )


def sign_components(
    key: Ed25519PrivateKey, components: dict[str, str], parameters: str
) -> dict[str, str]:
    """Signature-Input and Signature over any components, given by name."""
    lines = {f'"{name}"': value for name, value in components.items()}
    covered = f"({' '.join(lines)});{parameters}"
    signature = base64.b64encode(key.sign(_base(lines, covered))).decode()
    return {"signature-input": f"idmx={covered}", "signature": f"idmx=:{signature}:"}


@dataclass(frozen=True, slots=True)
class Claim:
    """A well-formed, timely signature. It proves nothing until each check below has passed."""

    key_id: KeyId
    sha256: bytes
    base: bytes
    signature: bytes

    def check_key(self, key: Ed25519PublicKey) -> None:
        try:
            key.verify(self.signature, self.base)
        except InvalidSignature:
            raise SignatureError(f"the signature does not match the key {self.key_id}") from None

    def check_body(self, sha256: bytes) -> None:
        if sha256 != self.sha256:
            raise SignatureError("Content-Digest does not match the body")

    def check_sender(self, sender: Mailbox | None) -> None:
        if sender is not None and sender.domain != self.key_id.domain:
            raise SignatureError(f"{self.key_id.domain} cannot sign for {sender.domain}")


@dataclass(frozen=True, slots=True)
class _Input:
    """The member of Signature-Input that is IDMX's."""

    label: str
    key_id: KeyId
    created: int
    covered: dict[str, tuple[str, dict[str, Any]]]  # name and parameters, by identifier
    serialised: str


def read_claim(request: RequestHead, now: float) -> Claim:
    """The request's IDMX signature, checked as far as is possible without key and body."""
    try:
        signed = _read_input(request.field("signature-input"))
        if (offset := abs(signed.created - int(now))) > MAX_CLOCK_SKEW:
            raise SignatureError(f"created is {offset} seconds off the clock here")
        signature = _read_signature(request.field("signature"), signed.label)
        base = _base(_component_lines(request, signed), signed.serialised)
        return Claim(signed.key_id, _read_digest(request.field("content-digest")), base, signature)
    except ValueError as error:
        raise SignatureError(sanitize(str(error))) from None


def _read_signature(field: str, label: str) -> bytes:
    if (usual := _USUAL_SIGNATURE.fullmatch(field)) and usual[1] == label:
        return base64.b64decode(usual[2])
    signature, _ = _dictionary("signature", field).get(label, (None, None))
    if type(signature) is not bytes:
        raise SignatureError("the Signature field has no byte sequence under that label")
    return signature


def _read_digest(field: str) -> bytes:
    usual = _USUAL_DIGEST.fullmatch(field)
    return base64.b64decode(usual[1]) if usual else parse_digest(field)


@functools.lru_cache(4)  # a busy sender repeats the field for a second, and it is costly to parse
def _read_input(field: str) -> _Input:
    label, components, parameters = _select(_dictionary("signature-input", field))
    created, keyid, algorithm = (parameters.get(name) for name in ("created", "keyid", "alg"))
    # Exact types: a Token equals the same string, and a bare parameter is True, an int.
    if type(created) is not int or type(keyid) is not str:
        raise SignatureError("the signature needs an integer created and a string keyid")
    if type(algorithm) is not str or algorithm != "ed25519":
        raise SignatureError('the signature needs alg="ed25519"')
    covered, serialised = _by_identifier(components), http_sf.ser([(components, parameters)])
    return _Input(label, KeyId.parse(keyid), created, covered, serialised)


def _dictionary(name: str, value: str) -> dict[str, Any]:
    if not value:
        raise SignatureError(f"the request has no {name} field")
    try:
        members: Any = http_sf.parse(value.encode("latin-1"), tltype="dictionary")
    except ValueError:
        raise SignatureError(f"{name} is not a structured dictionary") from None
    return dict(members)


def _select(inputs: dict[str, Any]) -> tuple[str, list[Any], dict[str, Any]]:
    tagged = [
        (label, components, parameters)
        for label, (components, parameters) in inputs.items()
        if type(parameters.get("tag")) is str and parameters["tag"] == TAG
    ]
    if len(tagged) != 1 or not isinstance(tagged[0][1], list):
        raise SignatureError(f'exactly one signature must have tag="{TAG}"')
    return tagged[0]


def _by_identifier(components: list[Any]) -> dict[str, tuple[str, dict[str, Any]]]:
    covered = {}
    for name, parameters in components:
        if type(name) is not str:
            raise SignatureError("a covered component is not a string")
        identifier = http_sf.ser((name, parameters))
        if identifier in covered:
            raise SignatureError(f"{sanitize(identifier, 100)} is covered twice")
        covered[identifier] = name, parameters
    if missing := [name for name in COVERED if f'"{name}"' not in covered]:
        raise SignatureError(f"the signature must cover {', '.join(missing)}")
    return covered


def _component_lines(request: RequestHead, signed: _Input) -> dict[str, str]:
    available, lines = Components(request), {}
    for identifier, (name, parameters) in signed.covered.items():
        try:
            lines[identifier] = available.value(name, parameters)
        except ValueError as error:
            raise SignatureError(f"cannot cover {identifier}: {error}") from None
    return lines


def _base(lines: dict[str, str], parameters: str) -> bytes:
    """RFC 9421 §2.5."""
    covered = "".join(f"{identifier}: {value}\n" for identifier, value in lines.items())
    return f'{covered}"@signature-params": {parameters}'.encode("ascii")
