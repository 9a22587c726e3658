"""Reads users' exceptions, any of whose methods may be missing, wrong or raise in turn.

The errors for bad arguments are here too, since ``exceptions`` itself checks an argument.
"""

import gc
import os
import re
import traceback
from types import TracebackType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# How Python begins its complaint about a missing or unknown argument of a step or of its settings
_WRONG_CALL = re.compile(
    r"(?:(?:WorkflowContext|Saga)\.\w+|(?:Step|Run|Sleep|SleepUntil|Call|Invoke|Notify|WaitForEvent"
    r"|WaitForWebhook|StepSettings|FlowControl)\.__init__)\(\) "
)


class BadArgument(ValueError):
    """An argument or a setting is not valid."""


class UnknownOption(BadArgument, TypeError):
    """The callee has no option of that name."""


def is_bad_argument(error: BaseException) -> bool:
    if type(error) is TypeError:
        return bool(_WRONG_CALL.match(message_of(error)))
    return issubclass(type(error), BadArgument)


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:
        return f"<{type(error).__name__} whose message cannot be read>"


def frames_of(error: BaseException) -> TracebackType | None:
    frames: TracebackType | None = object.__getattribute__(error, "__traceback__")
    return frames


def formatted(error: BaseException, frames: TracebackType | None = None) -> str | None:
    """The exception as Python prints it, if Python can."""
    try:
        return "".join(traceback.format_exception(type(error), error, frames or frames_of(error)))
    except BaseException:
        return None


def stack_of(error: BaseException, *, from_users_code: bool = False) -> str:
    frames = frames_of(error)
    while from_users_code and frames and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    return formatted(error, frames) or "".join(
        [*traceback.format_tb(frames), f"{type(error).__name__}: {message_of(error)}\n"]
    )


def drop_frames(error: BaseException) -> None:
    """Take the traceback off an exception, its causes and a group's members.

    A frame that names its own exception is a cycle, whose locals would wait for the garbage collector.
    """
    found, seen = [error], {id(error)}
    for each in found:
        BaseException.with_traceback(each, None)
        # Unlike reading attributes, this runs none of the exception's code.
        referents = gc.get_referents(each)
        for other in (*referents, *(item for part in referents if type(part) is tuple for item in part)):
            if issubclass(type(other), BaseException) and id(other) not in seen:
                seen.add(id(other))
                found.append(other)
