"""Small files in which the bridge keeps what it can do without. They stay on this host."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")


def read_notes(path: Path, member: str, parse: Callable[[Any], T]) -> dict[str, T]:
    try:
        return {key: parse(value) for key, value in json.loads(path.read_text())[member].items()}
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError, AttributeError):
        log.warning("%s is damaged; it starts empty", path)
        return {}


def write_notes(path: Path, member: str, notes: object) -> None:
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps({"version": 1, member: notes}))
    draft.replace(path)
