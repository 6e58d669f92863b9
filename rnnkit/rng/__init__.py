"""Randomness that is addressed, not drawn in sequence: one seed, one result, under any transforms."""

from rnnkit.rng.auditing import Report, Reuse, audit
from rnnkit.rng.jitting import jit
from rnnkit.rng.standalone import dropout
from rnnkit.rng.stream import Ledger, Stream, StreamError, replay
from rnnkit.rng.transforms import cond, eval_shape, remat, scan, while_loop

__all__ = [
    "Ledger",
    "Report",
    "Reuse",
    "Stream",
    "StreamError",
    "audit",
    "cond",
    "dropout",
    "eval_shape",
    "jit",
    "remat",
    "replay",
    "scan",
    "while_loop",
]
