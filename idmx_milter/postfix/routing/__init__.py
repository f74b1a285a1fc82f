"""Where Postfix would send mail without us."""
