"""Failures that get a sentence instead of a traceback."""


class UserError(Exception):
    """Something that the user can mend. The message is one sentence that says how."""
