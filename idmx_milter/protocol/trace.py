"""The receiver's trace headers, and the removal of forged ones (signing §8; RFC 8601 §5)."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from idmx_milter.protocol.key_id import KeyId

# How far into an Authentication-Results field its authserv-id is looked for.
_LOOKAHEAD = 4096
_DEEPEST_COMMENT = 8
MOST_RESULTS = 256  # five for each of the 50 hops that Postfix allows

# The empty line that ends the header, or a field to inspect. Some readers end a line at a bare CR.
_NOTABLE = re.compile(rb"(\n\r?\n)|[\r\n]authentication-results[ \t]*:", re.IGNORECASE)
# Postfix turns a stray CR into a space, so that continues a field too.
_FIELD_END = re.compile(rb"\n(?![ \t]|\r[^\n])")
# A first line that would continue our last field, or end the header as an mbox separator does.
_NOT_A_FIELD = re.compile(rb"\n(?:[ \t\0]|\r[^\n]|>*From [^:])")
# RFC 5322 §3.2.2. The innermost level repeats a pattern that nothing matches.
_COMMENT = rb"\((?:[^()\\]++|\\.|" * _DEEPEST_COMMENT + rb"(?!)" + rb")*+\)" * _DEEPEST_COMMENT
_SPACE_AND_COMMENTS = re.compile(rb"(?:[\s\0]++|%s)*+" % _COMMENT, re.DOTALL)
# authserv-id = value; value = token / quoted-string
_VALUE = re.compile(rb'"((?:[^"\\]|\\.)*)"|([^\s;()"/,]+)', re.DOTALL)


class TooManyResults(ValueError):
    """Inspecting them all would take too long."""


@dataclass(frozen=True, slots=True)
class TraceStyle:
    """What the way into Postfix asks of the trace headers."""

    # Filters read `([address])` as the last hop. Where Postfix's own field follows, ours must
    # not compete with it: rspamd does not know that "with IDMX" means TLS.
    is_last_hop: bool
    myhostname: str
    secret: str = ""  # tells a header check that the result is the true one


def authserv_id(host: str, myhostname: str) -> str:
    """The name on our results. Never Postfix's own, as amavis removes results that bear it."""
    return f"idmx.{host}" if host == myhostname.lower() else host


def trace_headers(
    key_id: KeyId, address: str, host: str, idempotency_key: str, date: str, style: TraceStyle
) -> bytes:
    literal = f"IPv6:{address}" if ":" in address else address
    client = f"[{literal}]" if style.is_last_hop else f"address={address}"
    proof = f" ({style.secret})" if style.secret else ""
    return (
        f"Received: from {key_id.domain} ({client}) by {host}"
        f" with IDMX id {idempotency_key}; {date}\r\n"
        f"Authentication-Results: {authserv_id(host, style.myhostname)}; idmx=pass"
        f" header.d={key_id.domain} header.s={key_id.selector}{proof}\r\n"
    ).encode()


class Stamper:
    """Puts `headers` before a message and drops the results that claim one of `our_names`.

    It takes the message in pieces of any size, and changes no other byte of it.
    """

    def __init__(self, headers: bytes, our_names: Collection[str]) -> None:
        self._our_names = our_names
        # Fields are found by the line end before them, so the last one of ours is held back.
        self._headers, self._pending = headers[:-1], headers[-1:]
        self._dropping = False
        self._in_body = False
        self._inspected = 0

    def feed(self, data: bytes) -> bytes:
        if self._in_body:
            return data
        self._pending += data
        if len(self._pending) < 2 * _LOOKAHEAD:
            return b""
        return self._scan(len(self._pending) - _LOOKAHEAD)

    def close(self) -> bytes:
        rest = b"" if self._in_body else self._scan(len(self._pending))
        return rest + b"\n" if self._dropping else rest

    def _scan(self, limit: int) -> bytes:
        """Decides on all that starts before `limit`."""
        data, position, kept = self._pending, 0, [self._headers]
        if self._headers and _NOT_A_FIELD.match(data):
            kept.append(b"\nX-Mailbox-Line: ")  # Postfix's own name for such a line
            position = 1
        self._headers = b""
        while position < limit:
            match = (_FIELD_END if self._dropping else _NOTABLE).search(data, position)
            end = min(match.start(), limit) if match else limit
            if not self._dropping:
                kept.append(data[position:end])
            position = end
            if match is None or end == limit:
                break
            if self._dropping:
                self._dropping = False
            elif match[1]:
                self._in_body, self._pending = True, b""
                return b"".join([*kept, data[position:]])
            else:
                self._dropping = self._is_forged(data, match.end(), position + _LOOKAHEAD)
                if not self._dropping:
                    kept.append(match[0])
                position = match.end()
        self._pending = data[position:]
        return b"".join(kept)

    def _is_forged(self, data: bytes, start: int, horizon: int) -> bool:
        self._inspected += 1
        if self._inspected > MOST_RESULTS:
            raise TooManyResults(
                f"the header has over {MOST_RESULTS} Authentication-Results fields"
            )
        end = _FIELD_END.search(data, start, horizon)
        value = data[start : end.start() if end else horizon]
        skipped = _SPACE_AND_COMMENTS.match(value)
        assert skipped
        if value.startswith(b"(", skipped.end()):
            return True  # its name is behind a comment that is too long or too deep
        match = _VALUE.match(value, skipped.end())
        if len(data) >= horizon and not end and (not match or match.end() == len(value)):
            return True  # padded so as to hide its name
        if not match:
            return False
        name = re.sub(rb"[\\\s\0]", b"", match[1] or match[2] or b"").rstrip(b".")
        return name.decode("latin-1").lower() in self._our_names
