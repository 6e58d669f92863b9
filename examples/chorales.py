"""Predicts each next frame of Bach's chorales with rnnkit's functional API, and reports the test NLL.

The loss is summed over the piano's 88 keys and averaged over predicted frames. Bai, Kolter and Koltun (2018)
report 8.45 for an LSTM and 8.43 for a GRU. The data is jsb-chorales-quarter.json, from
github.com/czhuang/JSB-Chorales-dataset, in the split of Boulanger-Lewandowski et al. (2012).
"""

import argparse
import functools
import json
import math
from pathlib import Path
from typing import Any

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import optax
from buckets import Batch, Example, make_batches
from jax import Array
from tqdm import trange

import rnnkit
from rnnkit import rng

KEYS, LOWEST_PITCH = 88, 21
SPLITS = ("train", "valid", "test")
CELLS = {"lstm": rnnkit.LSTM, "gru": rnnkit.GRU}
SHORTEST_BUCKET = 64


def initialize(rnn: rnnkit.RNN, pieces: list[Example], options: argparse.Namespace) -> Any:
    frames = np.concatenate([targets for _, targets in pieces])
    frequencies = (frames.sum(0) + 1) / (len(frames) + 2)
    return {
        "rnn": rnn.init(rng.Stream(options.seed).next("params"), in_features=KEYS),
        "kernel": jnp.zeros((options.features, KEYS)),
        # Most keys are nearly always silent. Starting from that, the RNN need not saturate to say so.
        "bias": jax.scipy.special.logit(frequencies.astype(np.float32)[None, None]),
    }


@functools.partial(jax.jit, static_argnames=("rnn", "dropout"))
def total_nll(
    rnn: rnnkit.RNN, params: Any, batch: Batch, key: Array | None = None, dropout: float = 0
) -> Array:
    """In nats, over every key of every real frame. A key turns dropout on."""
    _, hs = rnn.apply(
        params["rnn"], batch.inputs, seq_lengths=batch.lengths, key=key, deterministic=key is None
    )
    # A layer and rng.dropout address different bits, so they can share a key.
    logits = rng.dropout(key, hs, dropout) @ params["kernel"] + params["bias"]
    return optax.sigmoid_binary_cross_entropy(logits, batch.targets).sum(-1).sum(where=batch.mask)


def evaluate(rnn: rnnkit.RNN, params: Any, pieces: list[Example], batch_frames: int) -> float:
    batches = make_batches(pieces, batch_frames, SHORTEST_BUCKET)
    return sum(float(total_nll(rnn, params, batch)) for batch in batches) / count_frames(pieces)


def train(rnn: rnnkit.RNN, data: dict[str, list[Example]], options: argparse.Namespace) -> Any:
    """The parameters of the epoch with the best validation NLL."""
    epoch_batches = functools.partial(make_batches, data["train"], options.batch_frames, SHORTEST_BUCKET)
    schedule = optax.cosine_decay_schedule(options.learning_rate, options.epochs * len(epoch_batches()))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @jax.jit
    def update(params: Any, state: Any, batch: Batch, step: int) -> tuple[Any, Any]:
        key = rng.Stream(options.seed, step).next("dropout")
        gradients = jax.grad(
            lambda params: total_nll(rnn, params, batch, key, options.output_dropout) / options.batch_frames
        )(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    params = initialize(rnn, data["train"], options)
    state, step, shuffler = optimizer.init(params), 0, np.random.default_rng(options.seed)
    best_nll, best_epoch, best_params = math.inf, 0, params
    for epoch in (progress := trange(1, options.epochs + 1, desc="training", unit="epoch")):
        for batch in epoch_batches(shuffler):
            params, state = update(params, state, batch, step)
            step += 1
        nll = evaluate(rnn, params, data["valid"], options.batch_frames)
        progress.set_postfix_str(f"validation NLL {nll:.3f}", refresh=False)
        if nll < best_nll:
            best_nll, best_epoch, best_params = nll, epoch, params
    if not best_epoch:
        inputs.fail("training diverged; lower --learning-rate")
    print(f"validation NLL: {best_nll:.4f}, at epoch {best_epoch}")
    return best_params


def count_frames(pieces: list[Example]) -> int:
    return sum(len(targets) for _, targets in pieces)


def piano_roll(piece: Any, where: str) -> np.ndarray:
    """`[frames, 88]`, with 1 where a key sounds."""
    if not isinstance(piece, list):
        inputs.fail(f"{where}: expected a list of frames, got {piece!r:.40}")
    roll = np.zeros((len(piece), KEYS), np.float32)
    for time, frame in enumerate(piece):
        if not isinstance(frame, list):
            inputs.fail(f"{where}[{time}]: expected a list of MIDI pitches, got {frame!r:.40}")
        for pitch in frame:
            if pitch not in range(LOWEST_PITCH, LOWEST_PITCH + KEYS):
                inputs.fail(f"{where}[{time}]: {pitch!r:.40} is not a piano's MIDI pitch, 21 to 108")
            roll[time, int(pitch) - LOWEST_PITCH] = 1
    return roll


def read_chorales(path: Path) -> dict[str, list[Example]]:
    """For each split and piece: the frames but the last, and the frames that follow them."""
    try:
        document = json.loads(inputs.read_text(path))
    except json.JSONDecodeError as error:
        inputs.fail(f"{path} is not valid JSON: {error}")
    data = {}
    for split in SPLITS:
        if not isinstance(document, dict) or not isinstance(document.get(split), list):
            inputs.fail(
                f"{path} has no list of pieces under {split!r}; it needs the keys {', '.join(SPLITS)}"
            )
        rolls = [
            piano_roll(piece, f"{path}, {split}[{index}]") for index, piece in enumerate(document[split])
        ]
        data[split] = [(roll[:-1], roll[1:]) for roll in rolls if len(roll) > 1]
        if not data[split]:
            inputs.fail(f"{path} has nothing to predict under {split!r}: no piece has two frames or more")
    return data


def parse_options() -> argparse.Namespace:
    parser = inputs.make_parser(__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="FILE", help="the JSB Chorales JSON")
    add("--cell", choices=CELLS, default="lstm", help="the kind of RNN")
    add("--features", type=inputs.count, default=200, help="width of the RNN")
    add("--epochs", type=inputs.count, default=50, help="passes over the training pieces")
    add("--batch-frames", type=inputs.count, default=256, help="frames in a step, padding included")
    add("--input-dropout", type=inputs.rate, default=0.05, help="rate on the RNN's input")
    add("--output-dropout", type=inputs.rate, default=0.3, help="rate on the RNN's output")
    add("--weight-dropout", type=inputs.rate, default=0.5, help="rate on the recurrent kernel (DropConnect)")
    add("--learning-rate", type=inputs.positive, default=0.005, help="initial learning rate")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    data = read_chorales(options.data)
    for split, pieces in data.items():
        print(f"{split}: {len(pieces):,} pieces, {count_frames(pieces):,} frames to predict", flush=True)
    rnn = CELLS[options.cell](
        options.features, input_dropout_rate=options.input_dropout, weight_dropout_rate=options.weight_dropout
    )
    params = train(rnn, data, options)
    print(f"test NLL: {evaluate(rnn, params, data['test'], options.batch_frames):.4f}")


if __name__ == "__main__":
    inputs.run(main)
