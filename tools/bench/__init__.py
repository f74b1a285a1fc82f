"""IDMX beside SMTP on the same hosts. See docs/dev/performance.md."""
