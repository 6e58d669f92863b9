"""The ways to join the two directions of a layer, for its outputs and for its carry."""

from typing import Literal, get_args

import jax.numpy as jnp
from jax import Array

from rnnkit.core import validation

Merge = Literal["concat", "sum", "mean"]


def check(merge: object) -> None:
    validation.check_choice("merge", merge, get_args(Merge))


def join(merge: Merge, forward: Array, backward: Array) -> Array:
    if merge == "concat":
        return jnp.concatenate([forward, backward], axis=-1)
    return forward + backward if merge == "sum" else (forward + backward) / 2
