"""What the benchmark found, and its tables in Markdown."""

from dataclasses import dataclass, field
from statistics import median

DAEMONS, POSTFIX = ("milter", "policy", "bridge"), ("sending Postfix", "receiving Postfix")
PROCESSES = (*DAEMONS, *POSTFIX, "proxy")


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
    work: str
    figure: Figure
    baseline: Figure | None = None

    @property
    def ratio(self):
        # A run of a few messages can take less CPU time than /proc shows.
        if self.baseline and self.baseline.median:
            return f"{self.figure.median / self.baseline.median:.2f}×"
        return ""


def figures(samples, unit, value):
    """A figure for each label in `samples`."""
    return {
        label: Figure(label, [value(sample) for sample in taken], unit, taken)
        for label, taken in samples.items()
    }


def rates(samples):
    return figures(samples, "/s", lambda sample: sample.count / sample.delivered)


def times(samples):
    return figures(samples, " ms", lambda sample: 1000 * sample.delivered)


def hand_over_times(samples):
    return figures(samples, " ms", lambda sample: 1000 * sample.handed_over)


def cpu_times(samples, processes):
    """For each message."""
    return figures(samples, " ms", lambda s: 1000 * sum(s.cpu[p] for p in processes) / s.count)


def _number(value):
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _table(heads, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])


def results_table(results):
    rows = [[r.work, str(r.figure), str(r.baseline or ""), r.ratio] for r in results]
    return _table(["Work", "Measured", "Against", "Ratio"], rows)


def cpu_table(results):
    """Milliseconds per message. They are means, as /proc counts in steps of 10 ms."""
    rows = {}
    for result in results:
        for figure in filter(None, (result.figure, result.baseline)):
            samples = figure.samples
            if count := sum(sample.count for sample in samples):
                means = [1000 * sum(s.cpu[name] for s in samples) / count for name in PROCESSES]
                cells = [f"{mean:.2f}" for mean in (*means, sum(means))]
                share = f"{sum(sample.by_milter for sample in samples) / count:.0%}"
                rows.setdefault(id(samples), [result.work, figure.label, *cells, share])
    heads = ["CPU, ms per message", "Path", *PROCESSES, "all", "sent by the milter"]
    return _table(heads, list(rows.values()))
