"""Runs the product in a Postfix image that has the layer of packaging/container."""
