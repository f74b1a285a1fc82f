"""The configuration of a running daemon."""

from dataclasses import dataclass

from idmx_milter.config.model import Config


@dataclass
class LiveConfig:
    """Shared by a daemon's parts, so that a reload reaches them all at one moment."""

    current: Config
