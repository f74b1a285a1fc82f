"""`send`: submits a test message and follows it."""
