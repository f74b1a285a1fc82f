"""The daemon that answers the transport lookups of Postfix's queue manager."""
