"""The transport, which takes mail from Postfix's queue."""
