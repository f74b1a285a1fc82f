"""What `-o name=value` changes in other parameters: Postfix expands `$name` after applying it.

postconf can show that for one service at a time. To ask about all in one run, each service's
share of the parameters is given to it under a prefix.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from idmx_milter.postfix.syntax import Service

_REFERENCE = re.compile(r"\$\$|(\$(?:[{(]\s*)?)(\w+)")


def indirect_values(
    unexpanded: Mapping[str, str],
    services: Sequence[Service],
    expand: Callable[..., Mapping[str, str]],
) -> dict[str, dict[str, str]]:
    """By service. `services` are expanded already, and `expand` runs `postconf -x`."""
    users = defaultdict(set)
    for name, value in unexpanded.items():
        for _, used in _REFERENCE.findall(value):
            users[used].add(name)
    definitions, asked = [], {}
    for number, service in enumerate(services):
        prefix, options = f"service{number}_", service.options
        affected, pending = set(), list(options)
        while pending:
            new = users[pending.pop()] - affected - options.keys()
            affected |= new
            pending += new
        local = affected | options.keys()
        values = {name: _renamed(unexpanded[name], local, prefix) for name in affected}
        values |= {name: value.replace("$", "$$") for name, value in options.items() if users[name]}
        definitions += [
            word for n, value in values.items() for word in ("-o", f"{prefix}{n}={value}")
        ]
        asked |= {prefix + name: (service.key, name) for name in affected}
    if not asked:
        return {}
    # postconf shows only parameters that a known one uses.
    in_use = "2bounce_notice_recipient=" + " ".join(f"${name}" for name in asked)
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for alias, value in expand(*definitions, "-o", in_use, *asked).items():
        key, name = asked[alias]
        found[key][name] = value
    return dict(found)


def _renamed(value: str, names: Collection[str], prefix: str) -> str:
    return _REFERENCE.sub(lambda m: f"{m[1]}{prefix}{m[2]}" if m[2] in names else m[0], value)
