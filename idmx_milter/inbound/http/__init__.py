"""The bridge's HTTPS server."""
