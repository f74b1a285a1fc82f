"""Receiving: the bridge from IDMX requests to Postfix."""
