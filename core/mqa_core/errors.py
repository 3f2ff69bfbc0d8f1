"""The exceptions that a command reports as one message, without a traceback."""

_MAX_SUMMARY_CHARACTERS = 400


class InputError(ValueError):
    """The user's input is invalid. Commands exit with status 2."""


class RunError(RuntimeError):
    """The run failed for the reason in the message. Commands exit with status 1."""


def summarize_error(error: BaseException) -> str:
    """Return a library's exception as one line of bounded length."""
    return " ".join(str(error).split())[:_MAX_SUMMARY_CHARACTERS] or type(error).__name__
