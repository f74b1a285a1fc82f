"""An SMTP client for Postfix's own smtpd."""
