"""The error that an operator can mend."""


class OperatorError(Exception):
    """Shown as one message, without a traceback. It names the cause and, if known, the mend."""
