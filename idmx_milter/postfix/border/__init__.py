"""How Postfix marks a stranger's mail, so that we never sign it."""
