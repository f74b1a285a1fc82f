"""The example alert rules name only what the daemons export."""

import importlib
import re
from pathlib import Path

from prometheus_client import REGISTRY

from idmx_milter.inbound.refusal import Code
from idmx_milter.outbound.counts import MailPath

DAEMON_MODULES = (
    "idmx_milter.outbound.daemon",
    "policy_service.server",
    "idmx_milter.inbound.daemon",
)
RULES = (Path(__file__).parents[3] / "packaging" / "alerts.yml").read_text()


def test_each_metric_is_exported():
    for daemon in DAEMON_MODULES:
        importlib.import_module(daemon)
    exported = {m.name + ("_total" if m.type == "counter" else "") for m in REGISTRY.collect()}
    named = set(re.findall(r"\bidmx_\w+", RULES))
    assert named
    assert named <= exported


def test_each_path_and_result_exists():
    for label, values in (("path", MailPath), ("result", Code)):
        named = "|".join(re.findall(rf'{label}=~?"(.*?)"', RULES)).split("|")
        assert set(named) <= set(map(str, values))
