"""Rules of the draft, and what a receiver made of each."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from idmx_milter.protocol.text import inert


class Verdict(enum.StrEnum):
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
class Finding:
    subject: str
    rule: Rule
    verdict: Verdict
    detail: str


@dataclass
class Report:
    on_finding: Callable[[Finding], None]
    subject: str = ""  # the name or server that the next findings are about
    findings: list[Finding] = field(default_factory=list)

    def check(self, rule: Rule, fault: str | None) -> bool:
        """Records the rule as broken if there is a fault. Returns whether it holds."""
        broken = Verdict.FAIL if rule.level == "MUST" else Verdict.WARN
        self._add(rule, broken if fault else Verdict.OK, fault or "")
        return not fault

    def skip(self, rule: Rule, reason: str) -> None:
        self._add(rule, Verdict.SKIP, reason)

    def count(self, verdict: Verdict) -> int:
        return sum(finding.verdict is verdict for finding in self.findings)

    def _add(self, rule: Rule, verdict: Verdict, detail: str) -> None:
        self.findings.append(Finding(self.subject, rule, verdict, inert(detail, 400)))
        self.on_finding(self.findings[-1])
