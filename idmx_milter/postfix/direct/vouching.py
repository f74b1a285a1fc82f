"""`outbound.direct_despite`: what the operator declares unable to hold or redirect mail. No I/O."""

import re
from collections.abc import Iterable

from idmx_milter.postfix.settings.syntax import referenced_name, split_list, unbrace
from idmx_milter.postfix.settings.values import Settings


def vouched(entries: Iterable[str], settings: Settings) -> frozenset[str]:
    """Their `plain_name`s. An entry may be `$parameter`, or be copied with its `check_` word."""
    words = (word for entry in entries for word in split_list(entry))
    named = ((word, referenced_name(word)) for word in words)
    items = (item for word, name in named for item in (settings.items(name) if name else [word]))
    return frozenset(
        plain_name(item, settings) for item in items if not item.lower().startswith("check_")
    )


def address_of(item: str) -> str:
    """A milter or policy service without the options that it may have in braces."""
    return next(iter(split_list(unbrace(item))), "")


def plain_name(item: str, settings: Settings) -> str:
    """The same for the usual spellings of one milter, policy service or table."""
    name = re.sub(r"(?i)^(?:proxy:)?(?:inet:|unix:|local:|[a-z]+:(?=/))?", "", address_of(item))
    if re.fullmatch(r"[^/{]+:[0-9]+", name):
        return re.sub(r"[\[\]]", "", name.lower()).replace("localhost:", "127.0.0.1:")
    return name.removeprefix(f"{settings.queue_directory}/").lstrip("/")
