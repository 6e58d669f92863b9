"""Wrote the files here: `python tests/stored/write.py`, with rnnkit at commit eb9ab38 and JAX 0.10.2.

Never run it with a later rnnkit. The tests import the layers and calls from here, and compare.
"""

import pathlib
import pickle

import flax.serialization
import jax
import numpy as np

import rnnkit
import rnnkit.linen

FOLDER = pathlib.Path(__file__).resolve().parent
XS = np.sin(np.arange(30, dtype=np.float32)).reshape(2, 5, 3)
FLAGS = {"seq_lengths": [5, 3], "resets": np.eye(2, 5, 1, dtype=bool)}
RATES = {
    "num_layers": 2,
    "input_dropout_rate": 0.2,
    "dropout_rate": 0.3,
    "recurrent_dropout_rate": 0.25,
    "weight_dropout_rate": 0.2,
    "zoneout_rate": 0.15,
}
LAYERS = {
    "lstm": rnnkit.LSTM(4, layer_norm=True, peepholes=True, projection_features=3, **RATES),
    "gru": rnnkit.GRU(4, bidirectional=True, dropout_mode="sequence", **RATES),
    "elman": rnnkit.Elman(4, activation="relu", reverse=True),
}
SMALL = {"input_dropout_rate": 0.5}


def key(site):
    return rnnkit.rng.Stream(2024, 7).next(site)


def resume(rnn, params, carry):
    """The outputs of a chunk that follows `carry`, and the final `h`."""
    carry, ys = rnn.apply(params, XS, initial_carry=carry, key=key("dropout"), **FLAGS)
    return {"h": carry.h, "ys": ys}


def call_linen(module, variables):
    return module.apply(variables, rngs={"dropout": key("dropout")}, method=lambda m: [m(XS), m(XS)])


def call_nnx(module):
    """Two calls on the module's own stream, and one after `reseed`."""
    outputs = [module(XS), module(XS)]
    rnnkit.nnx.reseed(module, rnnkit.rng.Stream(2024, 7))
    return [*outputs, module(XS)]


def main():
    import orbax.checkpoint as ocp
    from flax import nnx

    def dump(name, value):
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))

    trees, outputs = {}, {}
    for name, rnn in LAYERS.items():
        noise = np.random.default_rng(0)  # No parameter stays at 0 or 1.
        initial = jax.device_get(rnn.init(key("params"), 3))
        params = jax.tree.map(lambda a, noise=noise: a + noise.normal(0, 0.1, a.shape).astype("f"), initial)
        carry, _ = rnn.apply(params, XS, key=key("dropout"), **FLAGS)
        trees[name] = {"params": params, "carry": jax.device_get(carry)}
        outputs[name] = resume(rnn, params, carry)
    dump("layers", LAYERS)
    dump("trees", trees)
    (FOLDER / "trees.msgpack").write_bytes(flax.serialization.to_bytes(trees))
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        checkpointer.save(FOLDER / "orbax", trees)

    module = rnnkit.linen.GRU(4, **SMALL)
    variables = jax.device_get(module.init(key("params"), XS))
    dump("linen", (module, variables))
    outputs["linen"] = call_linen(module, variables)

    module = rnnkit.nnx.GRU(3, 4, rngs=nnx.Rngs(0), **SMALL)
    module(XS)
    dump("nnx", module)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        checkpointer.save(FOLDER / "orbax_nnx", nnx.state(module))
    outputs["nnx"] = call_nnx(module)
    for marker in FOLDER.glob("*/commit_success.txt"):
        marker.write_text("")  # Orbax needs only the file, and writes this folder's absolute path into it.

    outputs["rng.dropout"] = rnnkit.rng.dropout(key("dropout"), XS, 0.5, example_ids=[7, 2**32 - 1], start=3)
    (FOLDER / "outputs.msgpack").write_bytes(flax.serialization.msgpack_serialize(jax.device_get(outputs)))


if __name__ == "__main__":
    main()
