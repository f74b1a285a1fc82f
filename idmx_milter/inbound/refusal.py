"""Why a request or a recipient is refused, and the problem document that says so (RFC 9457)."""

import enum
from collections.abc import Mapping

from idmx_milter.protocol import problems
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.key_id import KeyId
from idmx_milter.protocol.text import sanitize

# `doctor` signs with it to try the bridge. No DNS can have it.
TRIAL_KEY = KeyId("doctor", Domain("postfix-idmx.invalid"))


class Code(enum.Enum):
    """The name, in lower case, is the document's `code`. Senders may rely on it."""

    UNKNOWN_PATH = enum.auto(), problems.INVALID_REQUEST
    METHOD_NOT_ALLOWED = enum.auto(), problems.INVALID_REQUEST
    HTTP2_REQUIRED = enum.auto(), problems.INVALID_REQUEST
    INVALID_HEADER = enum.auto(), problems.INVALID_REQUEST
    INVALID_BODY = enum.auto(), problems.INVALID_REQUEST
    INVALID_ENVELOPE = enum.auto(), problems.INVALID_REQUEST
    UNKNOWN_AUTHORITY = enum.auto(), problems.INVALID_SIGNATURE
    INVALID_SIGNATURE = enum.auto(), problems.INVALID_SIGNATURE
    KEY_UNUSABLE = enum.auto(), problems.INVALID_SIGNATURE
    DIGEST_MISMATCH = enum.auto(), problems.INVALID_SIGNATURE
    SENDER_MISMATCH = enum.auto(), problems.INVALID_SIGNATURE
    DOMAIN_NOT_SERVED = enum.auto(), problems.POLICY_REJECTED
    SENDER_BLOCKED = enum.auto(), problems.POLICY_REJECTED
    UNSUPPORTED_VERSION = enum.auto(), problems.UNSUPPORTED_VERSION
    IDEMPOTENCY_CONFLICT = enum.auto(), problems.IDEMPOTENCY_CONFLICT
    MESSAGE_TOO_LARGE = enum.auto(), problems.MESSAGE_TOO_LARGE
    TOO_MANY_MESSAGES = enum.auto(), problems.RATE_LIMITED
    TOO_MANY_FAILURES = enum.auto(), problems.RATE_LIMITED
    TOO_MANY_REJECTIONS = enum.auto(), problems.RATE_LIMITED
    TOO_MUCH_AT_ONCE = enum.auto(), problems.RATE_LIMITED
    BUSY = enum.auto(), problems.TEMPORARY_FAILURE
    DISPLACED = enum.auto(), problems.TEMPORARY_FAILURE
    IN_PROGRESS = enum.auto(), problems.TEMPORARY_FAILURE
    BODY_INCOMPLETE = enum.auto(), problems.TEMPORARY_FAILURE
    SENDER_GONE = enum.auto(), problems.TEMPORARY_FAILURE
    KEY_LOOKUP_FAILED = enum.auto(), problems.TEMPORARY_FAILURE
    STORAGE_UNAVAILABLE = enum.auto(), problems.TEMPORARY_FAILURE
    STORE_FULL = enum.auto(), problems.TEMPORARY_FAILURE
    PROXY_REQUIRED = enum.auto(), problems.TEMPORARY_FAILURE
    POSTFIX_UNAVAILABLE = enum.auto(), problems.TEMPORARY_FAILURE
    HELO_REFUSED = enum.auto(), problems.TEMPORARY_FAILURE
    VERDICT_IN_DOUBT = enum.auto(), problems.TEMPORARY_FAILURE
    DOMAIN_DEFERRED = enum.auto(), problems.TEMPORARY_FAILURE
    INTERNAL_ERROR = enum.auto(), problems.TEMPORARY_FAILURE
    # Per recipient
    RECIPIENT_NOT_FOUND = enum.auto(), problems.RECIPIENT_NOT_FOUND
    MAILBOX_FULL = enum.auto(), problems.MAILBOX_FULL
    POLICY_REJECTED = enum.auto(), problems.POLICY_REJECTED
    RATE_LIMITED = enum.auto(), problems.RATE_LIMITED
    TEMPORARY_FAILURE = enum.auto(), problems.TEMPORARY_FAILURE

    def __init__(self, _number: object, problem_type: problems.ProblemType) -> None:
        self.type = problem_type

    def __str__(self) -> str:
        return self.name.lower()

    def document(self, detail: str, status: int, request_id: str) -> dict[str, object]:
        return {
            "type": self.type.uri,
            "title": self.type.title,
            "status": status,
            "detail": detail,
            "instance": f"urn:uuid:{request_id}",
            "code": str(self),
            "request_id": request_id,
        }


# These are outside the draft's table, and get the status that HTTP has for them.
_HTTP_STATUS = {Code.UNKNOWN_PATH: 404, Code.METHOD_NOT_ALLOWED: 405}


class Refusal(Exception):
    """Ends a request with nothing delivered (delivery §5.1). `cause` is for our log alone."""

    def __init__(
        self,
        code: Code,
        detail: object,
        *,
        cause: object = "",
        retry_after: int = 1,
        members: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.code = code
        self.detail = sanitize(str(detail), 400)
        self.cause = sanitize(str(cause), 400)
        self.status = _HTTP_STATUS.get(code) or code.type.status or 500
        self.headers = dict(headers or {})
        if code.type.temporary:
            self.headers["retry-after"] = str(retry_after)
        self._members = members or {}

    def document(self, request_id: str) -> dict[str, object]:
        return {**self.code.document(self.detail, self.status, request_id), **self._members}
