"""Idempotency records and rate counters."""
