"""The socketmap daemon that answers the transport lookups of Postfix."""
