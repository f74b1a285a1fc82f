"""What only commands do. No daemon imports it."""
