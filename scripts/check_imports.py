"""Checks which package may import which (docs/architecture.md)."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
IO_MODULES = ("asyncio", "socket", "ssl", "subprocess", "sqlite3", "os", "pathlib", "dns", "time")
FORBIDDEN = {
    "idmx_milter.protocol": ("idmx_milter", "policy_service", *IO_MODULES),
    "idmx_milter.inbound": ("idmx_milter.outbound", "idmx_milter.discovery", "idmx_milter.keys"),
    "idmx_milter.outbound": ("idmx_milter.inbound",),
    "idmx_milter.discovery": ("idmx_milter.inbound", "idmx_milter.outbound"),
    "idmx_milter.postfix": ("idmx_milter.inbound", "idmx_milter.outbound", "idmx_milter.discovery"),
    "policy_service": ("idmx_milter.resolver", "idmx_milter.https", "idmx_milter.keys"),
}


def imports(path: Path, package: str) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else None
            module = ".".join(filter(None, [base, node.module]))
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def main() -> int:
    faults = [
        f"{path.relative_to(ROOT)}:{line}: {package} must not import {module}"
        for package, forbidden in FORBIDDEN.items()
        for path in (ROOT / package.replace(".", "/")).rglob("*.py")
        for line, module in imports(path, ".".join(path.relative_to(ROOT).parts[:-1]))
        if not within(module, package) and any(within(module, name) for name in forbidden)
    ]
    print("\n".join(faults) or "import rules hold")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
