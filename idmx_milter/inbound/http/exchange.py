"""What HTTP/2 and HTTP/1.1 have in common."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from idmx_milter.inbound.request import Incoming

MAX_HEADER_BLOCK = 32 * 1024
READ_SIZE = 64 * 1024  # at a time, so that one connection cannot keep the others waiting
RESPONSE_WITHIN = 60  # for a client to take it
# After a refusal in mid-upload. Clients lose a response if a reset follows it closely.
LINGER = 0.5


class Response(NamedTuple):
    status: int
    fields: list[tuple[bytes, bytes]]
    body: bytes


Respond = Callable[[Incoming], Awaitable[Response]]
