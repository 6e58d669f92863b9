"""Trains a character language model, reports validation bits per character, and prints a sample.

By default it reads the Python reference text that ships in the standard library.
"""

import argparse
import functools
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from jax import Array
from tqdm import trange

import rnnkit.linen
from rnnkit import Carry
from rnnkit.rng import Stream

VALIDATION_SHARE = 0.05


class LanguageModel(nn.Module):
    vocabulary_size: int
    lstm: rnnkit.linen.LSTM

    def setup(self) -> None:
        self.embed = nn.Embed(self.vocabulary_size, 64, embedding_init=nn.initializers.normal(1.0))
        self.head = nn.Dense(self.vocabulary_size)

    def __call__(self, carry: Carry, tokens: Array, key: Array | None = None) -> tuple[Carry, Array]:
        """Logits `[batch, time, vocabulary]` of each next character. A key turns dropout on."""
        carry, hs = self.lstm(
            self.embed(tokens), initial_carry=carry, return_carry=True, key=key, deterministic=key is None
        )
        return carry, self.head(hs)

    def step(self, carry: Carry, token: Array) -> tuple[Carry, Array]:
        carry, h = self.lstm.step(carry, self.embed(token), deterministic=True)
        return carry, self.head(h)


def bits_per_character(
    model: LanguageModel, params: Any, carry: Carry, window: Array, key: Array | None = None
) -> tuple[Array, Carry]:
    carry, logits = model.apply(params, carry, window[:, :-1], key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, window[:, 1:]).mean() / math.log(2), carry


def cut_into_windows(tokens: np.ndarray, batch_size: int, length: int) -> list[np.ndarray]:
    """Each row continues the same row of the window before, so state can be carried from one to the next."""
    rows = tokens[: len(tokens) // batch_size * batch_size].reshape(batch_size, -1)
    return [rows[:, start : start + length + 1] for start in range(0, rows.shape[1] - 1, length)]


def train(model: LanguageModel, tokens: np.ndarray, options: argparse.Namespace) -> Any:
    windows = cut_into_windows(tokens, options.batch_size, options.window)
    zeros = model.lstm.initialize_carry((options.batch_size,))
    params = jax.jit(model.init)(Stream(options.seed).next("params"), zeros, windows[0])
    schedule = optax.warmup_cosine_decay_schedule(
        0, options.learning_rate, options.steps // 20, options.steps
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.1))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(
        params: Any, state: Any, carry: Carry, window: Array, step: int
    ) -> tuple[Any, Any, Carry, Array]:
        loss = functools.partial(bits_per_character, model, key=Stream(options.seed, step).next("dropout"))
        (bits, carry), gradients = jax.value_and_grad(loss, has_aux=True)(params, carry, window)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, carry, bits

    state, carry = optimizer.init(params), zeros
    for step in (progress := trange(options.steps, desc="training", mininterval=1)):
        index = step % len(windows)
        params, state, carry, bits = update(params, state, carry if index else zeros, windows[index], step)
        progress.set_postfix_str(f"{bits:.2f} bits per character", refresh=False)
    return params


def validate(model: LanguageModel, params: Any, tokens: np.ndarray, options: argparse.Namespace) -> float:
    batch_size = min(
        options.batch_size, math.ceil(len(tokens) / 2000)
    )  # Long rows: each starts from no context.
    windows = cut_into_windows(tokens, batch_size, options.window)
    measure = jax.jit(functools.partial(bits_per_character, model))
    carry, results = model.lstm.initialize_carry((batch_size,)), []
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

    carry, logits = apply(model.lstm.initialize_carry(()), prompt)
    _, tokens = jax.lax.scan(generate, (carry, logits[-1]), jax.random.split(key, length))
    return np.concatenate([prompt, tokens])


def read_text(path: Path | None, least: int) -> str:
    if path is None:
        # Topics quote one another. Repeats would leak training text into the validation split.
        text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    else:
        try:
            text = path.read_text(encoding="utf-8-sig").strip()
        except OSError as error:
            sys.exit(f"error: cannot read {path}: {error.strerror}")
        except UnicodeDecodeError as error:
            sys.exit(
                f"error: {path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8"
            )
    if not text:
        sys.exit(f"error: {path} is empty")
    if len(text) < least:
        sys.exit(
            f"error: {path or 'the text'} is too short: it has {len(text)} characters, and this --batch-size "
            f"and --window need {least}"
        )
    return text


def parse_options() -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="a UTF-8 text file")
    parser.add_argument("--steps", type=count, default=1200, help="optimiser steps")
    parser.add_argument("--features", type=count, default=256, help="width of the LSTM")
    parser.add_argument("--layers", type=count, default=1, help="stacked LSTM layers")
    parser.add_argument("--batch-size", type=count, default=32, help="rows of text in a step")
    parser.add_argument("--window", type=count, default=64, help="characters of each row in a step")
    parser.add_argument("--dropout", type=float, default=0.1, help="rate on the input of each LSTM layer")
    parser.add_argument("--learning-rate", type=float, default=0.01, help="peak learning rate")
    parser.add_argument("--sample", type=count, default=500, help="characters to generate")
    parser.add_argument("--seed", type=int, default=0, help="one seed gives one run")
    options = parser.parse_args()
    if not 0 <= options.dropout < 1:
        parser.error(f"argument --dropout: must be at least 0 and below 1, got {options.dropout}")
    if not 0 <= options.seed < 2**64:
        parser.error(f"argument --seed: must be from 0 to 2**64 - 1, got {options.seed}")
    return options


def main() -> None:
    options = parse_options()
    one_step = options.batch_size * (options.window + 1)
    text = read_text(
        options.text, least=math.ceil(max(one_step, 2 / VALIDATION_SHARE) / (1 - VALIDATION_SHARE))
    )
    codes, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    training, validation = np.split(tokens.astype(np.int32), [-int(len(tokens) * VALIDATION_SHARE)])
    print(f"{len(text):,} characters, {len(codes)} distinct, on {jax.default_backend()}", flush=True)

    lstm = rnnkit.linen.LSTM(
        options.features,
        num_layers=options.layers,
        input_dropout_rate=options.dropout,
        dropout_rate=options.dropout if options.layers > 1 else 0,
    )
    model = LanguageModel(len(codes), lstm)
    params = train(model, training, options)
    print(f"validation bits per character: {validate(model, params, validation, options):.3f}")
    key = Stream(options.seed).next("sample")
    generated = sample(model, params, validation[: options.window], key, options.sample)
    print(f"sample:\n{''.join(map(chr, codes[generated]))}")


if __name__ == "__main__":
    main()
