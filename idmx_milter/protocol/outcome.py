"""What an answer means for each recipient (errors §2, §3; delivery §5)."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from idmx_milter.protocol import problems
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.problems import Problem
from idmx_milter.protocol.response import Response
from idmx_milter.protocol.results import Result, Status, parse_results
from idmx_milter.protocol.text import sanitize


class Kind(enum.StrEnum):
    ACCEPTED = "accepted"
    REJECTED = "rejected"
    DEFERRED = "deferred"  # by a result: again under a new key, never by SMTP
    UNSETTLED = "unsettled"  # the receiver is alive: the same request again, never by SMTP
    UNREACHABLE = "unreachable"  # the same request again; SMTP after the fallback window
    NOT_IDMX = "not_idmx"  # SMTP at once


@dataclass(frozen=True, slots=True)
class Outcome:
    kind: Kind
    dsn: str  # RFC 3463
    text: str  # sanitize, and written for the author of the message
    retry_after: float = 0
    clocks_apart: bool = False


def unreachable(text: str, dsn: str = "4.4.1") -> Outcome:
    return Outcome(Kind.UNREACHABLE, dsn, sanitize(text, 400))


def not_idmx(reason: str) -> Outcome:
    return Outcome(Kind.NOT_IDMX, "2.0.0", sanitize(reason, 400))


def too_large(host: str, size: int, limit: int) -> Outcome:
    detail = f"{size} bytes exceed its limit of {limit}"
    return _explain(Kind.REJECTED, host, Problem(problems.MESSAGE_TOO_LARGE.uri, detail))


def read_answer(
    response: Response, recipients: Sequence[Mailbox], host: str, now: float
) -> dict[Mailbox, Outcome]:
    """One outcome for each recipient of the POST that `host` answered."""
    try:
        results = parse_results(response.body) if 200 <= response.status < 300 else None
    except ValueError:
        results = None
    if results is None:
        return dict.fromkeys(recipients, _of_request(response, host, now))
    if response.status != 200:
        results = {}
    text = f"{host} answered {response.status} with no result for this recipient"
    unknown = Outcome(Kind.UNSETTLED, "4.5.0", text)
    return {to: _of_result(results[to], host) if to in results else unknown for to in recipients}


def took_nothing(response: Response) -> bool:
    """Delivery §5.1. A proxy's 5xx or 2xx leaves open what the receiver behind it did."""
    return 300 <= response.status < 500 or (
        response.status >= 500 and bool(response.problem().known)
    )


def _of_result(result: Result, host: str) -> Outcome:
    if result.status is Status.ACCEPTED:
        return Outcome(Kind.ACCEPTED, "2.0.0", f"accepted over IDMX by {host}")
    return _explain(Kind(result.status), host, result.problem, result.retry_after)


def _of_request(response: Response, host: str, now: float) -> Outcome:
    """Only the receiver's own documents bounce mail or rule SMTP out; and any throttle."""
    problem, status = response.problem(), response.status
    known = problem.known
    if known is problems.UNSUPPORTED_VERSION and status == known.status:
        return not_idmx(f"{host} does not serve IDMX v1")
    if status < 400 or not response.has_problem_document():
        kind = Kind.UNSETTLED if status == 429 else Kind.UNREACHABLE
        problem = Problem(detail="nothing in IDMX's terms; a proxy may have answered")
    elif status >= 500:
        kind = Kind.UNREACHABLE if known in (None, problems.TEMPORARY_FAILURE) else Kind.UNSETTLED
    else:
        kind = Kind.UNSETTLED if known and known.temporary else Kind.REJECTED
    return _explain(kind, f"{host} (HTTP {status})", problem, response.retry_after(now))


def _explain(kind: Kind, who: str, problem: Problem, retry_after: float = 0) -> Outcome:
    final = kind is Kind.REJECTED
    if known := problem.known:
        dsn, title, name = known.dsn, known.title, known.identifier
    elif final:
        dsn, title, name = "0.0", "The receiving server refused the message", problem.uri
    else:
        dsn, title, name = (
            problems.TEMPORARY_FAILURE.dsn,
            problems.TEMPORARY_FAILURE.title,
            problem.uri,
        )
    said = ": ".join(filter(None, [name, problem.detail])) or "nothing more"
    request = f" (request {problem.request_id})" if problem.request_id else ""
    text = f"{title}. {who} said {said}{request}"
    return Outcome(kind, f"{5 if final else 4}.{dsn}", text, retry_after)
