"""JSON as the protocol uses it."""

import json
import re
from typing import Any, NoReturn

MAX_DEPTH = 32

# A string, terminated or not, or one bracket. The optional quote keeps the scan linear.
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?|[\[\]{}]', re.DOTALL)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def encode(document: object) -> bytes:
    text = json.dumps(document, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")  # a peer's lone surrogate stays a JSON escape


def decode_object(data: bytes) -> dict[str, Any]:
    """A JSON object in UTF-8. Anything else raises ValueError with the cause."""
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        _check_depth(data)
    try:
        document = _DECODER.decode(data.decode())
    except ValueError as error:
        raise ValueError(f"not JSON in UTF-8: {error}") from None
    if not isinstance(document, dict):
        raise ValueError("not a JSON object")
    return document


def _check_depth(data: bytes) -> None:
    depth = 0
    for match in _STRING_OR_BRACKET.finditer(data):
        depth += (match[0] in (b"[", b"{")) - (match[0] in (b"]", b"}"))
        if depth > MAX_DEPTH:
            raise ValueError(f"nested deeper than {MAX_DEPTH} levels")
