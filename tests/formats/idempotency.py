"""What the dumps of idempotency records hold, by format. SQLite and Redis hold the same."""

from pathlib import Path

from idmx_milter.inbound.store.base import Record

FORMATS = Path(__file__).parent

_UNKNOWN = (
    b'{"recipient":"u%d@example.org","status":"rejected","problem":'
    b'{"type":"https://idmx-project.org/problems/recipient_not_found"}}'
)
ACCEPTED = Record(
    bytes(range(32)), b'{"results":[{"recipient":"bob@example.org","status":"accepted"}]}'
)
UNKNOWN_USERS = Record(bytes(32), b'{"results":[%s]}' % b",".join(_UNKNOWN % n for n in range(100)))
RECORDS = {
    1: {"example.net/k1": ACCEPTED},
    2: {"example.net/k2": ACCEPTED, "example.net/k3": UNKNOWN_USERS},
}
