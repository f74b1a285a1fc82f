"""The errors that an operator can mend."""


class OperatorError(Exception):
    """Shown as one message, without a traceback. It names the cause and, if known, the mend."""


class Fatal(OperatorError):
    """The daemon cannot go on. Its service manager starts a new one."""
