"""The counts that `status` shows: first as JSON has them, then as text."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from idmx_milter.cli.output import moment, section
from idmx_milter.outbound.tallies import OTHERS, Tally

_PATHS = {
    "idmx": "delivered over IDMX ({idmx_direct} while the author waited)",
    "rejected": "refused or expired over IDMX",
    "fallback": "fell back to SMTP",
    "smtp": "submitted for SMTP",
}
_UNITS = ((3600, "h"), (60, "min"), (1, "s"), (0.001, "ms"))
_NOT_REFUSALS = ("processed", "replayed", "capabilities")


def of_sending(tally: Tally) -> dict[str, Any]:
    paths, observed = Counter[str](), Counter[str]()
    domains: dict[str, Counter[str]] = defaultdict(Counter)
    latencies: dict[str, Counter[int]] = defaultdict(Counter)
    for (path, domain), recipients in tally.paths.items():
        paths[path] += recipients
        if path == "observed":
            observed[domain] += recipients
        elif path != "smtp":
            domains[domain][path] += recipients
    for (domain, within), recipients in tally.latencies.items():
        latencies[domain][within] += recipients
    return {
        "recipients": _by_path(paths) | {"smtp": paths["smtp"]},
        "observed": dict(observed.most_common()),
        "smtp_reasons": [
            {
                "reason": reason or None,
                "recipients": recipients,
                "example": tally.examples.get(reason) or None,
            }
            for reason, recipients in tally.reasons.most_common()
        ],
        "domains": [
            {
                "domain": domain or None,
                **_by_path(counts),
                "median_seconds": _quantile(latencies[domain], 0.5),
                "p95_seconds": _quantile(latencies[domain], 0.95),
            }
            for domain, counts in sorted(domains.items(), key=lambda each: -each[1].total())
        ],
    }


def of_receiving(counts: Counter[str]) -> dict[str, Any]:
    requests = {
        name.removeprefix("requests "): count
        for name, count in counts.most_common()
        if name.startswith("requests ")
    }
    return {
        "recipients": {s: counts[f"recipients {s}"] for s in ("accepted", "rejected", "deferred")},
        "requests": {result: requests.pop(result, 0) for result in _NOT_REFUSALS},
        "refusals": requests,
    }


def _by_path(paths: Counter[str]) -> dict[str, int]:
    return {
        "idmx": paths["direct"] + paths["transport"],
        "idmx_direct": paths["direct"],
        "rejected": paths["rejected"],
        "fallback": paths["fallback"],
    }


def _quantile(latencies: Counter[int], share: float) -> float | None:
    """The seconds within which that share was accepted."""
    wanted = share * latencies.total()
    for within in sorted(latencies):
        if (wanted := wanted - latencies[within]) <= 0:
            return within / 1000
    return None


def describe_sending(report: Mapping[str, Any]) -> Iterator[str]:
    counts = report["recipients"]
    total = sum(counts[path] for path in _PATHS)
    shares = [
        [str(counts[path]), f"{counts[path] / total:.0%}", label.format(**counts)]
        for path, label in _PATHS.items()
        if total
    ]
    yield from section("Recipients in the last 30 days", ["COUNT", "SHARE", "PATH"], shares)
    reasons = [
        [str(row["recipients"]), row["example"] or "-", row["reason"] or "other reasons"]
        for row in report["smtp_reasons"]
    ]
    domains = [
        [
            row["domain"] or "(others)",
            *(str(row[path]) for path in ("idmx", "rejected", "fallback")),
            *(_duration(row[quantile]) for quantile in ("median_seconds", "p95_seconds")),
        ]
        for row in report["domains"]
    ]
    seen = [
        ["(others)" if domain == OTHERS else domain, str(count)]
        for domain, count in report["observed"].items()
    ]
    heads = ["DOMAIN", "DELIVERED", "REFUSED", "FELL BACK", "HALF WITHIN", "95% WITHIN"]
    for table in (
        ("Why mail went by SMTP", ["COUNT", "FOR EXAMPLE", "REASON"], reasons),
        ("By domain", heads, domains),
        ("Would have gone over IDMX", ["DOMAIN", "RECIPIENTS"], seen),
    ):
        if table[2]:
            yield from section(*table)


def describe_receiving(report: Mapping[str, Any]) -> Iterator[str]:
    if not (inbound := report.get("inbound")):
        return
    rows = [(count, f"recipients {status}") for status, count in inbound["recipients"].items()]
    rows += [(inbound["requests"]["replayed"], "requests repeated, and not delivered again")]
    rows += [(count, f"requests refused: {code}") for code, count in inbound["refusals"].items()]
    counted = [[str(count), what] for count, what in rows if count]
    yield from section("Received over IDMX in the last 30 days", ["COUNT", "WHAT"], counted)
    if senders := [
        [row["domain"], str(row["accepted"]), str(row["refused"]), moment(row["last_seen"])]
        for row in report["senders"]
    ]:
        heads = ["DOMAIN", "ACCEPTED", "REFUSED", "LAST SEEN"]
        yield from section("Domains that sent to us, and their messages", heads, senders)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    size, unit = next(each for each in _UNITS if seconds >= each[0])
    return f"{seconds / size:.3g} {unit}"
