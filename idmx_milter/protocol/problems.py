"""Problem types and documents (errors §1, §2; RFC 9457)."""

from dataclasses import dataclass

from idmx_milter.protocol.text import sanitize

TYPE_PREFIX = "https://idmx-project.org/problems/"
MEDIA_TYPE = "application/problem+json"


@dataclass(frozen=True, slots=True)
class ProblemType:
    identifier: str
    status: int | None  # of a request-level answer; None if it only occurs per recipient
    temporary: bool
    dsn: str  # RFC 3463 subject and detail; the outcome supplies the class
    title: str

    @property
    def uri(self) -> str:
        return TYPE_PREFIX + self.identifier


# errors §2, row by row.
PROBLEM_TYPES = (
    INVALID_REQUEST := ProblemType(
        "invalid_request", 400, False, "5.2", "The receiving server could not read the request"
    ),
    INVALID_SIGNATURE := ProblemType(
        "invalid_signature", 401, False, "7.7", "The sending domain's signature did not verify"
    ),
    POLICY_REJECTED := ProblemType(
        "policy_rejected", 403, False, "7.1", "The receiving server's policy refuses this message"
    ),
    RECIPIENT_NOT_FOUND := ProblemType(
        "recipient_not_found", None, False, "1.1", "There is no such mailbox"
    ),
    UNSUPPORTED_VERSION := ProblemType(
        "unsupported_version", 404, False, "5.5", "The two servers share no IDMX version"
    ),
    IDEMPOTENCY_CONFLICT := ProblemType(
        "idempotency_conflict", 409, False, "5.0", "The request's key was used for another message"
    ),
    MESSAGE_TOO_LARGE := ProblemType(
        "message_too_large", 413, False, "3.4", "The message is too large for the receiving server"
    ),
    RATE_LIMITED := ProblemType(
        "rate_limited", 429, True, "7.0", "The receiving server is limiting the rate of mail"
    ),
    MAILBOX_FULL := ProblemType("mailbox_full", None, True, "2.2", "The mailbox is full"),
    TEMPORARY_FAILURE := ProblemType(
        "temporary_failure", 503, True, "3.0", "The receiving server cannot take the message now"
    ),
)
_BY_URI = {problem_type.uri: problem_type for problem_type in PROBLEM_TYPES}


@dataclass(frozen=True, slots=True)
class Problem:
    """A peer's problem document. Its texts are sanitize."""

    uri: str = ""
    detail: str = ""
    request_id: str = ""

    @property
    def known(self) -> ProblemType | None:
        return _BY_URI.get(self.uri)

    @classmethod
    def read(cls, document: object) -> "Problem":
        """Never fails: RFC 9457 §3.1 has members of the wrong type ignored."""
        members = document if isinstance(document, dict) else {}

        def text(name: str, limit: int) -> str:
            value = members.get(name)
            return sanitize(value, limit) if isinstance(value, str) else ""

        return cls(
            text("type", 100), text("detail", 200) or text("title", 200), text("request_id", 64)
        )
