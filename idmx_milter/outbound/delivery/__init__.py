"""The delivery of one message to one domain."""
