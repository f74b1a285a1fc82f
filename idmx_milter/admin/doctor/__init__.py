"""The checks of `postfix-idmx doctor`. Each is a generator of findings."""
