"""The postfix-idmx command, one module per subcommand."""
