"""IDMX for Postfix."""

__version__ = "0.3.0"
