"""Mail under faults, with every recipient accounted for. See docs/dev/soak.md."""
