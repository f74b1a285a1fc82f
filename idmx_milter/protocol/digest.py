"""Content-Digest (RFC 9530; signing §2.2)."""

import base64

import http_sf


def format_digest(sha256: bytes) -> str:
    return f"sha-256=:{base64.b64encode(sha256).decode()}:"


def parse_digest(value: str) -> bytes:
    """The one SHA-256 value in the field. Other algorithms are ignored."""
    repeated: list[tuple[str, str]] = []
    try:
        digests = http_sf.parse(
            value.encode("latin-1"),
            tltype="dictionary",
            on_duplicate_key=lambda key, context: repeated.append((key, context)),
        )
    except ValueError:
        raise ValueError("Content-Digest is not a structured dictionary") from None
    once = ("sha-256", "dictionary") not in repeated
    match digests:
        case {"sha-256": (bytes(sha256), _)} if once and len(sha256) == 32:
            return sha256
    raise ValueError("Content-Digest needs exactly one sha-256 entry of 32 bytes")
