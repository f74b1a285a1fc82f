"""Mail under faults, with every recipient accounted for. See docs/performance.md."""
