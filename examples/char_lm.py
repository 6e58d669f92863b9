"""Trains a character language model, reports validation bits per character, and prints a sample.

The model uses rnnkit's Linen modules. By default it reads the Python reference text that ships in the
standard library. It splits each batch over the visible devices, and with --checkpoint-dir it can be resumed.
"""

import argparse
import functools
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import flax.linen as nn
import inputs
import jax
import jax.numpy as jnp
import numpy as np
import optax
import parallel
from checkpoints import Checkpoints
from jax import Array
from tqdm import tqdm

import rnnkit.linen
from rnnkit import Carry
from rnnkit.rng import Stream

VALIDATION_SHARE = 0.05
CELLS = {
    "lstm": rnnkit.linen.LSTM,
    "mingru": rnnkit.linen.MinGRU,
    "lru": rnnkit.linen.LRU,
    "slstm": rnnkit.linen.SLSTM,
}
TRAINING_OPTIONS = (
    "cell",
    "seed",
    "steps",
    "features",
    "layers",
    "batch_size",
    "window",
    "dropout",
    "learning_rate",
)


class LanguageModel(nn.Module):
    vocabulary_size: int
    make_rnn: Callable[[], Any]
    feed_forward: int
    """The width of a hidden layer after the recurrent ones, or 0 for none."""

    def setup(self) -> None:
        self.embed = nn.Embed(self.vocabulary_size, 64, embedding_init=nn.initializers.normal(1.0))
        self.rnn = self.make_rnn()
        self.head = nn.Dense(self.vocabulary_size)
        if self.feed_forward:
            self.hidden = nn.Dense(self.feed_forward)

    def read_out(self, hs: Array) -> Array:
        return self.head(nn.relu(self.hidden(hs)) if self.feed_forward else hs)

    def __call__(self, carry: Carry, tokens: Array, key: Array | None = None) -> tuple[Carry, Array]:
        """Logits `[batch, time, vocabulary]` of each next character. A key turns dropout on."""
        carry, hs = self.rnn(
            self.embed(tokens), initial_carry=carry, return_carry=True, key=key, deterministic=key is None
        )
        return carry, self.read_out(hs)

    def step(self, carry: Carry, token: Array) -> tuple[Carry, Array]:
        carry, h = self.rnn.step(carry, self.embed(token), deterministic=True)
        return carry, self.read_out(h)


def bits_per_character(
    model: LanguageModel, params: Any, carry: Carry, window: Array, key: Array | None = None
) -> tuple[Array, Carry]:
    carry, logits = model.apply(params, carry, window[:, :-1], key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, window[:, 1:]).mean() / math.log(2), carry


def cut_into_windows(tokens: np.ndarray, batch_size: int, length: int) -> list[np.ndarray]:
    """Each row continues the same row of the window before, so state can be carried from one to the next."""
    rows = tokens[: len(tokens) // batch_size * batch_size].reshape(batch_size, -1)
    return [rows[:, start : start + length + 1] for start in range(0, rows.shape[1] - 1, length)]


def train(model: LanguageModel, tokens: np.ndarray, options: argparse.Namespace, run: dict[str, Any]) -> Any:
    checkpoints = Checkpoints(options.checkpoint_dir, run) if options.checkpoint_dir else None
    windows = cut_into_windows(tokens, options.batch_size, options.window)
    schedule = optax.warmup_cosine_decay_schedule(
        0, options.learning_rate, options.steps // 20, options.steps
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.1))
    copied, split = parallel.make_shardings(options.batch_size)
    # These and the number of the step, which gives the window and the dropout key, are all that a run needs.
    shardings = {"params": copied, "optimizer": copied, "carry": split}

    @functools.partial(jax.jit, out_shardings=shardings)
    def start() -> dict[str, Any]:
        carry = model.make_rnn().initialize_carry((options.batch_size,))
        params = model.init(Stream(options.seed).next("params"), carry, windows[0])
        return {"params": params, "optimizer": optimizer.init(params), "carry": carry}

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(shardings, copied))
    def update(state: dict[str, Any], window: Array, step: int) -> tuple[dict[str, Any], Array]:
        # Each pass over the text starts from no context.
        carry = jax.tree.map(lambda leaf: jnp.where(step % len(windows), leaf, 0), state["carry"])
        loss = functools.partial(bits_per_character, model, key=Stream(options.seed, step).next("dropout"))
        (bits, carry), gradients = jax.value_and_grad(loss, has_aux=True)(state["params"], carry, window)
        updates, moments = optimizer.update(gradients, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "optimizer": moments, "carry": carry}, bits

    done, state = checkpoints.resume(start) if checkpoints else (0, start())
    print(f"training from step {done} on {split.num_devices} {jax.default_backend()} device(s)", flush=True)
    progress = tqdm(
        range(done, options.steps),
        "training",
        options.steps,
        initial=done,
        mininterval=1,
        disable=jax.process_index() > 0,
    )
    for step in progress:
        state, bits = update(state, parallel.place(windows[step % len(windows)], split), step)
        progress.set_postfix_str(f"{float(bits):.2f} bits per character", refresh=False)
        if checkpoints and ((step + 1) % options.save_every == 0 or step + 1 == options.steps):
            checkpoints.save(step + 1, state)
    return jax.device_get(state["params"])


def validate(model: LanguageModel, params: Any, tokens: np.ndarray, options: argparse.Namespace) -> float:
    batch_size = min(
        options.batch_size, math.ceil(len(tokens) / 2000)
    )  # Long rows: each starts from no context.
    windows = cut_into_windows(tokens, batch_size, options.window)
    measure = jax.jit(functools.partial(bits_per_character, model))
    carry, results = model.make_rnn().initialize_carry((batch_size,)), []
    for window in windows:
        bits, carry = measure(params, carry, window)
        results.append(bits)
    return float(np.average(results, weights=[window.shape[1] - 1 for window in windows]))


def sample(model: LanguageModel, params: Any, prompt: np.ndarray, key: Array, length: int) -> np.ndarray:
    """The prompt, read in one call, and its continuation, written one `step` at a time."""
    apply: Any = functools.partial(model.apply, params)

    def generate(state: tuple[Carry, Array], key: Array) -> tuple[tuple[Carry, Array], Array]:
        carry, logits = state
        token = jax.random.categorical(key, logits / 0.7)  # A temperature below 1 makes fewer typos.
        return apply(carry, token, method="step"), token

    carry, logits = apply(model.make_rnn().initialize_carry(()), prompt)
    _, tokens = jax.lax.scan(generate, (carry, logits[-1]), jax.random.split(key, length))
    return np.concatenate([prompt, tokens])


def read_corpus(path: Path | None, least: int) -> str:
    if path is None:
        # Topics quote one another. Repeats would leak training text into the validation split.
        text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    else:
        text = inputs.read_text(path).strip()
    if len(text) < least:
        inputs.fail(
            f"{path or 'the text'} is too short: it has {len(text)} characters, and this --batch-size "
            f"and --window need {least}"
        )
    return text


def parse_options() -> argparse.Namespace:
    parser = inputs.make_parser(__doc__)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="a UTF-8 text file")
    add("--cell", choices=CELLS, default="lstm", help="the recurrent cell")
    add("--steps", type=inputs.count, default=1200, help="optimiser steps")
    add("--features", type=inputs.count, default=256, help="width of each recurrent layer")
    add("--layers", type=inputs.count, default=1, help="stacked recurrent layers")
    add("--batch-size", type=inputs.count, default=32, help="rows of text in a step")
    add("--window", type=inputs.count, default=64, help="characters of each row in a step")
    add("--dropout", type=inputs.rate, default=0.1, help="rate on the input of each recurrent layer")
    add("--learning-rate", type=inputs.positive, default=0.01, help="peak learning rate")
    add("--sample", type=inputs.count, default=500, help="characters to generate")
    add("--checkpoint-dir", type=Path, metavar="DIR", help="save there, and resume from what is there")
    add("--save-every", type=inputs.count, default=200, help="steps between checkpoints")
    parallel.add_options(parser)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    one_step = options.batch_size * (options.window + 1)
    text = read_corpus(
        options.text, least=math.ceil(max(one_step, 2 / VALIDATION_SHARE) / (1 - VALIDATION_SHARE))
    )
    codes, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    training, validation = np.split(tokens.astype(np.int32), [-int(len(tokens) * VALIDATION_SHARE)])
    print(f"{len(text):,} characters, {len(codes)} distinct", flush=True)
    run = {f"--{name.replace('_', '-')}": getattr(options, name) for name in TRAINING_OPTIONS}
    run["the text's SHA-256"] = hashlib.sha256(text.encode()).hexdigest()[:16]
    parallel.join_processes(options, run)

    make_rnn = functools.partial(
        CELLS[options.cell],
        options.features,
        name=options.cell,
        num_layers=options.layers,
        input_dropout_rate=options.dropout,
        dropout_rate=options.dropout if options.layers > 1 else 0,
    )
    # A cell that is linear in its state cannot combine characters on its own, so a hidden layer follows it.
    is_linear = options.cell in ("mingru", "lru")
    model = LanguageModel(len(codes), make_rnn, feed_forward=options.features if is_linear else 0)
    params = train(model, training, options, run)
    digest = hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(params)))
    print(f"SHA-256 of the parameters: {digest.hexdigest()[:16]}")
    print(f"validation bits per character: {validate(model, params, validation, options):.3f}")
    key = Stream(options.seed).next("sample")
    generated = sample(model, params, validation[: options.window], key, options.sample)
    print(f"sample:\n{''.join(map(chr, codes[generated]))}")


if __name__ == "__main__":
    inputs.run(main)
