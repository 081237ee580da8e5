"""The errors that lorafold raises on purpose.

A message gives the file, the cause and the remedy.
"""


class LorafoldError(Exception):
    """The job was refused or failed. No output was left, and no input was changed."""


class UsageError(LorafoldError, ValueError):
    """An argument is malformed, or contradicts another."""


class InputError(LorafoldError):
    """An input is missing, unreadable or damaged."""


class InputChangedError(InputError):
    """An input was saved again while it was being read."""


class NotAnAdapterError(InputError):
    """A file holds tensors, but no dialect knows them."""


class MismatchError(LorafoldError):
    """The inputs do not fit each other, or leave open how they fit."""


class UnsupportedError(LorafoldError):
    """An input is sound, but of a kind for which no right result can be computed."""


class OutputError(LorafoldError):
    """The result cannot be stored where, or in the type, that was asked."""
