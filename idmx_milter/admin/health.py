"""What keeps a host that is set to send from sending, in a line or two for `status`."""

import os

from idmx_milter.admin import accounts
from idmx_milter.admin.doctor.senders import general_obstacle
from idmx_milter.admin.domains import keyless_advice
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.wiring_faults import sending_faults
from idmx_milter.runtime.errors import OperatorError


def sending_health(config: Config) -> dict[str, str | None]:
    """For root, as the milter's account sees it."""
    if not config.signing or config.outbound.rollout.mode != "on":
        return {"obstacle": None, "keyless": None}
    return _health(config) if os.geteuid() else accounts.call_as(accounts.SENDER, _health, config)


def _health(config: Config) -> dict[str, str | None]:
    try:
        snapshot = PostfixSnapshot(Postfix(config.postfix_dir))
        return {
            "obstacle": _obstacle(config, snapshot),
            "keyless": keyless_advice(config, snapshot, ask_dns=False),
        }
    except (OperatorError, OSError) as failure:
        return {"obstacle": f"Postfix's settings cannot be checked: {failure}", "keyless": None}


def _obstacle(config: Config, snapshot: PostfixSnapshot) -> str | None:
    if cause := general_obstacle(config, snapshot):
        return f"no mail goes over IDMX: {cause}"
    fault = next(filter(None, sending_faults(snapshot, config.outbound.strangers).values()), None)
    return fault and f"Postfix is not fully wired: {fault}"
