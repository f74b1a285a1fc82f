"""HTTPS, DNS, and which addresses we may reach."""
