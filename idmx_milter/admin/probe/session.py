"""Requests to one server, judged by rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from idmx_milter.admin.probe.delivery import ProbeDelivery
from idmx_milter.admin.probe.report import ProbeReport, Rule
from idmx_milter.net.https import Https, NoResponse, Peer
from idmx_milter.protocol import problems
from idmx_milter.protocol.problems import ProblemType
from idmx_milter.protocol.response import Response
from idmx_milter.protocol.signature import MESSAGES_PATH

TIMEOUT = 15
SLOWEST_UPLOAD = 250_000  # bytes a second

PROBLEM_MEDIA_TYPE = Rule("problem-media-type", "errors §1", f"errors are {problems.MEDIA_TYPE}")


@dataclass
class ProbeSession:
    https: Https
    peer: Peer
    report: ProbeReport
    _refusals: list[Response] = field(default_factory=list)
    _stalled: bool = False

    async def ask(
        self,
        rule: Rule,
        method: str,
        path: str,
        fields: Mapping[str, str] | None = None,
        body: bytes | None = None,
    ) -> Response | None:
        """None if the rule is already settled for want of an answer."""
        if self._stalled:
            self.report.skip(rule, "the server has stopped answering")
            return None
        timeout = TIMEOUT + len(body or b"") / SLOWEST_UPLOAD
        try:
            return await self.https.request(self.peer, method, path, timeout, fields, body)
        except NoResponse as error:
            self._stalled = error.timed_out
            self.report.check(rule, str(error))
            return None

    async def post(self, rule: Rule, delivery: ProbeDelivery) -> Response | None:
        fields, body = delivery.request(self.peer.authority)
        return await self.ask(rule, "POST", MESSAGES_PATH, fields, body)

    async def expect_refusal(
        self, rule: Rule, delivery: ProbeDelivery, *allowed: ProblemType
    ) -> bool:
        response = await self.post(rule, delivery)
        return response is not None and self.judge_refusal(rule, response, *allowed)

    def judge_refusal(self, rule: Rule, response: Response, *allowed: ProblemType) -> bool:
        known = response.problem().known
        if known in allowed and known.status == response.status:
            self._refusals.append(response)
            return self.report.check(rule, None)
        self.unexpected(rule, response, f"{allowed[0].status} {allowed[0].identifier}")
        return False

    def unexpected(self, rule: Rule, response: Response, expected: str) -> None:
        """Any request may be put off, which neither keeps a rule nor breaks it."""
        known = response.problem().known
        if known and known.temporary and known.status == response.status:
            self.report.skip(rule, f"put off with {describe(response)}")
        else:
            self.report.check(rule, f"expected {expected}, got {describe(response)}")

    def judge_media_types(self) -> None:
        if not self._refusals:
            self.report.skip(PROBLEM_MEDIA_TYPE, "no problem document was seen")
            return
        faults = (media_type_fault(response, problems.MEDIA_TYPE) for response in self._refusals)
        self.report.check(PROBLEM_MEDIA_TYPE, next(filter(None, faults), None))


def describe(response: Response) -> str:
    problem = response.problem()
    name = problem.known.identifier if problem.known else problem.uri
    return f"{response.status} {name}".strip() + (f": {problem.detail}" if problem.detail else "")


def media_type_fault(response: Response, expected: str) -> str | None:
    found = response.fields.get("content-type", "").partition(";")[0].strip().lower()
    return None if found == expected else f"Content-Type is {found or 'missing'}"
