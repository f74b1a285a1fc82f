"""All that knows Postfix: its tools, its settings and its smtpd services."""
