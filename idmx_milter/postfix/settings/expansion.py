"""What each service sees: Postfix expands `$name` only after it has applied the `-o` options.

postconf can show that for one service at a time. To ask about all in one run, each service's
share of the parameters is given to it under a prefix.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from idmx_milter.postfix.settings.syntax import Service

_REFERENCE = re.compile(r"\$\$|(\$(?:[{(]\s*)?)(\w+)")


def values_by_service(
    parameters: Mapping[str, str],
    services: Sequence[Service],
    expand: Callable[..., Mapping[str, str]],
) -> dict[str, dict[str, str]]:
    """The overrides of each service and all that they change. `expand` runs `postconf -x`."""
    users = defaultdict(set)
    for name, value in parameters.items():
        for _, used in _REFERENCE.findall(value):
            users[used].add(name)
    found = {service.key: dict(service.options) for service in services}
    arguments: list[str] = []
    asked: dict[str, tuple[str, str]] = {}
    for number, service in enumerate(services):
        own, pending = dict(service.options), list(service.options)
        while pending:
            for name in users[pending.pop()] - own.keys():
                own[name] = parameters[name]
                pending.append(name)
        prefix = f"service{number}_"
        if unexpanded := [name for name, value in own.items() if "$" in value]:
            asked |= {prefix + name: (service.key, name) for name in unexpanded}
            for name, value in own.items():
                arguments += ["-o", f"{prefix}{name}={_renamed(value, own, prefix)}"]
    if asked:
        # postconf shows only the parameters that a known one uses.
        in_use = "2bounce_notice_recipient=" + " ".join(f"${alias}" for alias in asked)
        expanded = expand(*arguments, "-o", in_use, *asked)
        for alias, (key, name) in asked.items():
            found[key][name] = expanded.get(alias, "")
    return found


def _renamed(value: str, names: Collection[str], prefix: str) -> str:
    return _REFERENCE.sub(lambda m: f"{m[1]}{prefix}{m[2]}" if m[2] in names else m[0], value)
