"""Rules of the draft, and what a receiver made of each."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from idmx_milter.protocol.text import sanitize


class Grade(enum.StrEnum):
    OK = "ok"
    FAIL = "fail"  # a MUST is broken
    WARN = "warn"  # a SHOULD is not followed
    SKIP = "skip"  # could not be told


@dataclass(frozen=True)
class Rule:
    name: str  # stable, for scripts
    section: str
    text: str
    level: Literal["MUST", "SHOULD"] = "MUST"


@dataclass(frozen=True)
class Observation:
    subject: str
    rule: Rule
    verdict: Grade
    detail: str


@dataclass
class ProbeReport:
    on_finding: Callable[[Observation], None]
    subject: str = ""  # the name or server that the next findings are about
    findings: list[Observation] = field(default_factory=list)

    def check(self, rule: Rule, fault: str | None) -> bool:
        """Records the rule as broken if there is a fault. Returns whether it holds."""
        broken = Grade.FAIL if rule.level == "MUST" else Grade.WARN
        self._add(rule, broken if fault else Grade.OK, fault or "")
        return not fault

    def skip(self, rule: Rule, reason: str) -> None:
        self._add(rule, Grade.SKIP, reason)

    def count(self, verdict: Grade) -> int:
        return sum(finding.verdict is verdict for finding in self.findings)

    def _add(self, rule: Rule, verdict: Grade, detail: str) -> None:
        self.findings.append(Observation(self.subject, rule, verdict, sanitize(detail, 400)))
        self.on_finding(self.findings[-1])
