"""Which domains speak IDMX, where, and whether their mail may go that way."""
