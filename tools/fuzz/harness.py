import random
import zlib
from typing import NamedTuple


class Target(NamedTuple):
    check: object
    seeds: tuple[bytes, ...]


def target(*seeds):
    return lambda check: Target(check, seeds)


def pieces(data):
    """`data` cut at places that depend on nothing else, so that a finding can be repeated."""
    chance = random.Random(zlib.crc32(data))
    longest = chance.choice([1, 7, 64, 2000]) + len(data) // 200
    start = 0
    while start < len(data):
        end = start + chance.randint(1, longest)
        yield data[start:end]
        start = end


def one_line(text):
    """Whether `text` is fit for a reply or a log line."""
    return text.isascii() and text.isprintable()
