"""`jax.export`, with a symbolic batch size."""

import jax
import numpy as np

import rnnkit
from tests.support.helpers import KEY, assert_close, normal, random_params, with_gradients

BATCH = {
    "xs": normal(0, 4, 6, 4),
    "seq_lengths": np.array([6, 3, 0, 5], np.int32),
    "resets": normal(1, 4, 6) > 1,
    "example_ids": np.arange(4, dtype=np.int32),
}
RATES = "input_dropout_rate", "recurrent_dropout_rate", "weight_dropout_rate", "zoneout_rate"
RNN = rnnkit.LSTM(4, checkpoint_every=3, truncate_every=4, peepholes=True, **dict.fromkeys(RATES, 0.2))
PARAMS = random_params(RNN, 4)


def test_export_with_a_symbolic_batch_size():
    run = with_gradients(lambda params, batch: RNN.apply(params, **batch, key=KEY, return_states=True))
    expected = run(PARAMS, BATCH)
    types = jax.export.symbolic_args_specs((PARAMS, BATCH), (None, "b, ..."))
    exported = jax.export.export(run)(*types)
    assert_close(exported.call(PARAMS, BATCH), expected)
    one_row = jax.tree.map(lambda array: array[3:], BATCH)
    assert_close(exported.call(PARAMS, one_row)[1][1], expected[1][1][3:])


def test_an_exported_function_that_takes_and_returns_a_carry_can_be_saved():
    start = RNN.initialize_carry(4)

    def step(carry, x):
        return RNN.step(PARAMS, carry, x, deterministic=True)

    arguments = start, BATCH["xs"][:, 0]
    saved = jax.export.export(jax.jit(step))(*jax.export.symbolic_args_specs(arguments, "b, ...")).serialize()
    assert_close(jax.export.deserialize(saved).call(*arguments), step(*arguments))
