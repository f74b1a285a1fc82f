"""Checks an IDMX receiver against the draft, from outside."""
