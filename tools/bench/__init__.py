"""IDMX beside SMTP on the same hosts. See docs/performance.md."""
