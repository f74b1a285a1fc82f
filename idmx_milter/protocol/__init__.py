"""IDMX itself, without I/O. Section numbers refer to the parts of the IDMX v1 draft."""
