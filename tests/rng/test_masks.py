"""Masks are the same everywhere, for good, and statistically sound. Also `rng.dropout`."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit import rng
from tests.support import oracle
from tests.support.helpers import KEY, SHOW, assert_equal

# Users' seeds depend on these. They must never change.
PINNED = {
    "key": [1766102800, 2549284932],
    "layer": "67beaed55d387ffd20ff36fb6bd3f09f",
    "standalone": "c9ff7cdfd2bfabf09f5577e37ec37938",
}

PROGRAM = """
import json, jax, numpy as np, rnnkit
key, ones = rnnkit.rng.Stream(2024, 7).next("encoder"), np.ones((2, 2, 32), "f")
rnn = rnnkit.Elman(32, activation="relu", use_bias=False, input_dropout_rate=0.3)
params = {"layer_0": {"forward": {"kernel": np.eye(32), "recurrent_kernel": np.zeros((32, 32))}}}
masks = {"layer": rnn.apply(params, ones, key=key)[1], "standalone": rnnkit.rng.dropout(key, ones, 0.3)}
packed = {name: np.packbits(np.asarray(mask) != 0).tobytes().hex() for name, mask in masks.items()}
print(json.dumps({"key": jax.random.key_data(key).tolist(), **packed}))
"""


def test_the_pinned_vectors_are_the_oracles():
    key = oracle.draw(2024, 7, "encoder", 0)
    masks = [oracle.keep(key, 0.3, 0, [0, 1], [[0, 1]] * 2, 32, kind) for kind in (0x726E0001, 0x726E0002)]
    assert [key, *(np.packbits(mask).tobytes().hex() for mask in masks)] == list(PINNED.values())


def test_a_new_process_with_other_flags_gives_the_pinned_vectors():
    flags = {"JAX_THREEFRY_PARTITIONABLE": "0", "JAX_ENABLE_X64": "1", "PYTHONHASHSEED": "random"}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | flags)
    assert json.loads(output) == PINNED


def test_this_process_gives_the_pinned_vectors(capsys):
    exec(PROGRAM, {})
    assert json.loads(capsys.readouterr().out) == PINNED


def z_score(successes, chance):
    return abs(successes.mean() - chance) / np.sqrt(chance * (1 - chance) / successes.size)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_the_keep_rate_is_right_overall_and_along_each_axis(rate):
    ys = np.asarray(rng.dropout(KEY, np.ones((64, 128, 128), "f"), rate))
    np.testing.assert_allclose(ys[ys != 0], 1 / (1 - rate), rtol=1e-6)
    assert z_score(ys != 0, 1 - rate) < 4
    for axis in range(3):
        chi_square = [z_score(part != 0, 1 - rate) ** 2 for part in np.moveaxis(ys, axis, 0)]
        assert abs(np.mean(chi_square) - 1) < 4 * np.sqrt(2 / len(chi_square))


def test_masks_are_independent_across_rows_steps_units_layers_directions_and_draws():
    def masks(step=0, draw=0, **rates):
        """`[batch, time, direction, unit]`. Each direction of each layer passes its own 64 units through."""
        rnn = rnnkit.Elman(64, **SHOW | {"input_dropout_rate": 0} | rates, num_layers=2, bidirectional=True)
        params = rnn.init(KEY, 128)
        for layer in params.values():
            layer["backward"]["kernel"] = jnp.eye(128, 64, -64)
        _, ys = rnn.apply(params, np.ones((32, 64, 128), "f"), key=rng.replay(0, step, "a", draw))
        return np.asarray(ys != 0).reshape(32, 64, 2, 64)

    base = masks(dropout_rate=0.5)
    pairs = {
        "rows": (base[1:], base[:-1]),
        "steps": (base[:, 1:], base[:, :-1]),
        "rows with steps": (base[1:, :-1], base[:-1, 1:]),
        "steps with units": (base[:, 1:, :, :-1], base[:, :-1, :, 1:]),
        "units": (base[..., 1:], base[..., :-1]),
        "directions": (base[:, :, 0], base[:, :, 1]),
        "mirrored directions": (base[:, :, 0], base[:, ::-1, 1]),
        "layers": (base, masks(input_dropout_rate=0.5)),
        "training steps": (base, masks(step=1, dropout_rate=0.5)),
        "draws": (base, masks(draw=1, dropout_rate=0.5)),
    }
    assert [name for name, (first, second) in pairs.items() if z_score(first == second, 0.5) > 4] == []


def test_standalone_dropout_is_the_same_in_chunks_steps_microbatches_and_with_padding():
    ones = np.ones((3, 4, 16), "f")
    whole = rng.dropout(KEY, ones, 0.5)
    assert_equal(rng.dropout(KEY, ones[:, 2:], 0.5, start=[2, 2, 2]), whole[:, 2:])
    assert_equal(rng.dropout(KEY, ones[:, 3], 0.5, start=3), whole[:, 3])
    assert_equal(rng.dropout(KEY, ones[1:], 0.5, example_ids=[1, 2]), whole[1:])
    assert_equal(rng.dropout(KEY, ones.swapaxes(0, 1), 0.5, time_major=True).swapaxes(0, 1), whole)
    assert_equal(jax.vmap(lambda xs, n: rng.dropout(KEY, xs, 0.5, example_ids=n))(ones, jnp.arange(3)), whole)
    padded = np.pad(ones, [(0, 0), (1, 2), (0, 0)], constant_values=np.nan)
    ys = rng.dropout(KEY, padded, 0.5, mask=np.tile(np.arange(7) > 0, (3, 1)), seq_lengths=[5, 5, 5])
    assert_equal(ys, np.pad(whole, [(0, 0), (1, 2), (0, 0)]))


def test_standalone_dropout_keeps_the_dtype_and_can_be_off():
    ones = jnp.ones((3, 16), jnp.bfloat16)
    assert rng.dropout(KEY, ones, 0.1).dtype == jnp.bfloat16
    assert_equal([rng.dropout(None, ones, 0.5, deterministic=True), rng.dropout(None, ones, 0)], [ones, ones])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda xs: rng.dropout(None, xs, 0.5), ValueError, "deterministic=True"),
        (lambda xs: rng.dropout(xs, KEY, 0.5), TypeError, "xs"),
        (lambda xs: rng.dropout(KEY, xs, 2), ValueError, "rate"),
        (lambda xs: rng.dropout(KEY, xs.astype(int), 0.5), TypeError, "floats"),
        (lambda xs: rng.dropout(KEY, xs[0, 0], 0.5), ValueError, "needs example_ids"),
        (lambda xs: rng.dropout(KEY, xs, 0.5, example_ids=[0]), ValueError, r"example_ids.*\(3,\)"),
        (lambda xs: rng.dropout(KEY, xs, 0.5, start=[0]), ValueError, r"start.*\(3,\)"),
        (lambda xs: rng.dropout(KEY, xs[0], 0.5, seq_lengths=[1] * 4), ValueError, "no time axis"),
        (lambda xs: jax.vmap(lambda xs: rng.dropout(KEY, xs, 0.5))(xs), ValueError, "neither"),
    ],
)
def test_standalone_dropout_refuses(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((3, 4, 16), "f"))


def test_a_mask_by_sequence_lasts_until_a_reset_whole_in_chunks_and_in_steps():
    ones, resets = np.ones((2, 6, 32), "f"), np.array([[0, 0, 1, 0, 1, 0], [1, 0, 0, 0, 0, 0]], bool)
    kept = oracle.keep(jax.random.key_data(KEY), 0.5, 0, [0, 1], resets.cumsum(1), 32, 0x726E0007)

    def drop(xs, **keywords):
        return rng.dropout(KEY, xs, 0.5, mode="sequence", **keywords)

    assert_equal(drop(ones, resets=resets), 2 * kept)
    assert_equal(drop(ones.swapaxes(0, 1), resets=resets.T, time_major=True), 2 * kept.swapaxes(0, 1))
    assert_equal(drop(ones[:1, :3], seq_lengths=[2], start=9), 2 * kept[:1, :3] * [[[1], [1], [0]]])
    with rng.audit() as report:
        assert_equal(drop(ones[:, 3:], resets=resets[:, 3:], start=3, segment=[1, 1]), 2 * kept[:, 3:])
        assert_equal(drop(ones[:, 2], resets=resets[:, 2], start=2, segment=[0, 1]), 2 * kept[:, 2])
    assert (report.masks, report.reuses) == (8, [])
    with pytest.raises(ValueError, match="mode"):
        rng.dropout(KEY, ones, 0.5, mode="locked")
