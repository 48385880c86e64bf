"""The one error that a command raises for its user."""


class UsageError(Exception):
    """Input that a command cannot use. Its text names the cause and the remedy; the exit status is 2."""
