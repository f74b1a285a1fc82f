"""Hands received mail to Postfix."""
