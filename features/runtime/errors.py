"""The errors that a user can cause and cure. The command line prints them without a traceback."""

from collections.abc import Iterable


class UserError(ValueError):
    """Input that tbrnet can't use. The message names the cause and the remedy."""


class OptionError(UserError):
    """A wrong call: an option out of range, or two that contradict each other."""


class LeakError(UserError):
    """A score that would be too high, because training has seen its test videos."""


class VideoError(UserError):
    """One video can't be read. The others go on."""


def some(names: Iterable[object], limit: int = 3) -> str:
    """Name the first few of `names` for a message, and count the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
