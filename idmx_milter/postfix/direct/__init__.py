"""What direct delivery must know: all that Postfix may do to a message after the milter."""
