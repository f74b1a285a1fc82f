"""Sending: one engine and one ledger behind two doors, the milter and the transport."""
