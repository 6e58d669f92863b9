"""Batches of ragged sequences in only a few shapes, since JAX compiles once for each shape."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Example = tuple[np.ndarray, np.ndarray]
"""Inputs and targets, each with time as its first axis."""


class Batch(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray
    lengths: np.ndarray

    @property
    def mask(self) -> np.ndarray:
        """`[batch, time]`, true at real steps."""
        return self.lengths[:, None] > np.arange(self.targets.shape[1])[None]


def make_batches(
    examples: Sequence[Example], size: int, shortest: int, shuffler: np.random.Generator | None = None
) -> list[Batch]:
    """Every example once, padded to `shortest` times a power of two, in batches of about `size` steps.

    A bucket's last batch is filled with rows of length 0, which rnnkit's layers pass over.
    """
    buckets: dict[int, list[Example]] = {}
    for index in shuffler.permutation(len(examples)) if shuffler else range(len(examples)):
        doublings = ((len(examples[index][0]) - 1) // shortest).bit_length()
        buckets.setdefault(shortest * 2**doublings, []).append(examples[index])
    batches = []
    for length, bucket in buckets.items():
        rows = max(1, size // length)
        batches += [_pad(bucket[start : start + rows], rows, length) for start in range(0, len(bucket), rows)]
    if shuffler:
        shuffler.shuffle(batches)
    return batches


def _pad(examples: Sequence[Example], rows: int, length: int) -> Batch:
    inputs, targets = (np.zeros((rows, length, *part.shape[1:]), part.dtype) for part in examples[0])
    batch = Batch(inputs, targets, np.zeros(rows, np.int32))
    for row, example in enumerate(examples):
        batch.lengths[row] = steps = len(example[0])
        batch.inputs[row, :steps], batch.targets[row, :steps] = example
    return batch
