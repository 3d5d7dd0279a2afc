"""The error that any daemon may raise while it starts."""


class SetupError(Exception):
    """A flag, file or installation that the operator must fix. The command prints it without a traceback."""
