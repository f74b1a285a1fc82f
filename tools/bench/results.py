"""What the benchmark found, and its tables in Markdown."""

from dataclasses import dataclass, field
from statistics import median

PROCESSES = ("milter", "policy", "bridge", "sending Postfix", "receiving Postfix", "proxy")


@dataclass(frozen=True)
class Figure:
    """One quantity, measured once in each round."""

    label: str
    values: list[float]
    unit: str
    samples: list = field(default_factory=list)

    @property
    def median(self):
        return median(self.values)

    def __str__(self):
        low, high = _number(min(self.values)), _number(max(self.values))
        spread = f" ({low} to {high})" if len(self.values) > 1 else ""
        return f"{self.label}: {_number(self.median)}{self.unit}{spread}"


@dataclass(frozen=True)
class Result:
    """The limits apply to the ratio, or to the figure itself if there is no baseline."""

    work: str
    figure: Figure
    baseline: Figure | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def value(self):
        if self.baseline is None:
            return self.figure.median
        # A run of a few messages can take less CPU time than /proc shows.
        return self.figure.median / self.baseline.median if self.baseline.median else float("nan")

    @property
    def target(self):
        unit = "×" if self.baseline else self.figure.unit
        if self.at_least:
            return f"≥ {self.at_least:g}{unit}: {_verdict(self.value >= self.at_least)}"
        if self.at_most:
            return f"≤ {self.at_most:g}{unit}: {_verdict(self.value <= self.at_most)}"
        return ""


def _verdict(met):
    return "met" if met else "**missed**"


def _number(value):
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _table(heads, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])


def results_table(results):
    rows = [
        [
            r.work,
            str(r.figure),
            str(r.baseline or ""),
            f"{r.value:.2f}×" * bool(r.baseline),
            r.target,
        ]
        for r in results
    ]
    return _table(["Work", "Measured", "Against", "Ratio", "Target"], rows)


def cpu_table(results):
    """Milliseconds per message. They are means, as /proc counts in steps of 10 ms."""
    rows = {}
    for result in results:
        for figure in filter(None, (result.figure, result.baseline)):
            if samples := figure.samples:
                means = [
                    1000 * sum(sample.cpu.get(name, 0) for sample in samples) / len(samples)
                    for name in PROCESSES
                ]
                cells = [f"{mean:.2f}" for mean in (*means, sum(means))]
                rows[result.work, figure.label] = [result.work, figure.label, *cells]
    return _table(["CPU, ms per message", "Path", *PROCESSES, "all"], list(rows.values()))
