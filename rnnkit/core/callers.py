"""Finds the user's line behind a call, through whichever interface it came."""

import inspect
import itertools
import traceback
import warnings
from types import FrameType

_LIBRARIES = "rnnkit", "flax", "jax", "contextlib"


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=len(_library_frames()))


def location() -> str:
    """The user's line, as `file:line`."""
    frame = _library_frames()[-1].f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def _library_frames() -> list[FrameType]:
    """The stack frames from this function outwards, up to the first one in the user's code."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [
        *itertools.takewhile(lambda f: f.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES, frames)
    ]
