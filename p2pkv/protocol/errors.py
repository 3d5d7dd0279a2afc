"""The one error that every daemon can raise on its way up."""


class SetupError(Exception):
    """A flag, file or installation that the operator must fix. The command prints it without a traceback."""
