"""The alert rules, the dashboard and the manual name only what the daemons export."""

import importlib
import json
import re
from pathlib import Path

import pytest
from prometheus_client import REGISTRY
from prometheus_client.metrics import MetricWrapperBase

from idmx_milter.inbound.refusal import Code
from idmx_milter.outbound.counts import MailPath

DAEMON_MODULES = (
    "idmx_milter.outbound.daemon",
    "policy_service.metrics",
    "idmx_milter.inbound.daemon",
)
ROOT = Path(__file__).parents[3]
RULES = (ROOT / "packaging/alerts.yml").read_text()
PANELS = json.loads((ROOT / "packaging/grafana-dashboard.json").read_text())["panels"]
TARGETS = [target for panel in PANELS for target in panel.get("targets", [])]
QUERIES = "\n".join(target["expr"] for target in TARGETS)


@pytest.fixture(scope="module")
def exported():
    """The labels of each series. Only the collectors know those of a metric without samples."""
    for daemon in DAEMON_MODULES:
        importlib.import_module(daemon)
    endings = {"counter": "_total", "histogram": "_bucket"}
    return {
        metric.name + endings.get(metric.type, ""): {*collector._labelnames, "instance", "le"}
        for collector in REGISTRY._collector_to_names
        if isinstance(collector, MetricWrapperBase)
        for metric in collector.describe()
    }


@pytest.mark.parametrize("text", [RULES, QUERIES], ids=["rules", "dashboard"])
def test_each_metric_is_exported(exported, text):
    named = set(re.findall(r"\bidmx_\w+", text))
    assert named
    assert named <= exported.keys()


def test_each_label_of_the_dashboard_is_one_of_its_metric(exported):
    for target in TARGETS:
        for metric in re.findall(r"\bidmx_\w+", target["expr"]):
            used = re.findall(
                r"by \((\w+)\)|(\w+)=~?\"|\{\{(\w+)\}\}", " ".join(map(str, target.values()))
            )
            assert set(map("".join, used)) <= exported[metric], target


def test_each_path_and_result_exists():
    for label, values in (("path", MailPath), ("result", Code)):
        named = "|".join(re.findall(rf'{label}=~?"(.*?)"', RULES + QUERIES)).split("|")
        assert set(named) <= set(map(str, values))


def test_the_manual_lists_the_metrics_of_sending(exported):
    listed = re.findall(r"(?m)^\| `(idmx_\w+)", (ROOT / "docs/monitoring.md").read_text())
    names = {name.removesuffix("_bucket") for name in exported}
    assert set(listed) == {name for name in names if not name.startswith("idmx_bridge_")}
