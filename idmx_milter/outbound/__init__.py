"""Sending: one engine and one ledger behind the milter and the transport."""
