"""Trains a part-of-speech tagger with rnnkit's NNX modules, and reports its UPOS accuracy on a test set.

One bidirectional LSTM reads the characters of each word, and another reads the words of each sentence.
It takes any treebank of universaldependencies.org, such as github.com/UniversalDependencies/UD_English-EWT.
"""

import argparse
import functools
from pathlib import Path

import inputs
import jax.numpy as jnp
import numpy as np
import optax
from buckets import Batch, Example, make_batches
from flax import nnx
from jax import Array
from tqdm import tqdm
from treebank import PADDING, UNKNOWN, Vocabulary, read_sentences

import rnnkit.nnx
from rnnkit.rng import Stream

SHORTEST_BUCKET = 16


class Tagger(nnx.Module):
    def __init__(self, vocabulary: Vocabulary, features: int, dropout: float, rngs: nnx.Rngs) -> None:
        embed = functools.partial(nnx.Embed, embedding_init=nnx.initializers.normal(0.3), rngs=rngs)
        self.embed_word = embed(UNKNOWN + 1 + len(vocabulary.words), 64)
        self.embed_character = embed(UNKNOWN + 1 + len(vocabulary.characters), 24)
        self.spelling = rnnkit.nnx.LSTM(24, 48, bidirectional=True, rngs=rngs)
        self.context = rnnkit.nnx.LSTM(
            64 + 2 * 48, features, bidirectional=True, input_dropout_rate=dropout, rngs=rngs
        )
        self.head = nnx.Linear(2 * features, len(vocabulary.tags), rngs=rngs)

    def __call__(self, batch: Batch) -> Array:
        """Logits `[batch, words, tags]`."""
        words, characters = jnp.asarray(batch.inputs[..., 0]), jnp.asarray(batch.inputs[..., 1:])
        # Sentences and words are two batch axes here. The final states skip each word's padding.
        carry, _ = self.spelling(
            self.embed_character(characters), mask=characters != PADDING, return_carry=True
        )
        forward, backward = carry.h
        xs = jnp.concatenate([self.embed_word(words), forward, backward], axis=-1)
        return self.head(self.context(xs, seq_lengths=batch.lengths))


@nnx.jit(static_argnames="seed")
def update(model: Tagger, optimizer: nnx.Optimizer, batch: Batch, seed: int, step: int) -> None:
    def loss(model: Tagger) -> Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch), batch.targets)
        return losses.sum(where=batch.mask) / losses.size  # A nearly empty batch counts for little.

    rnnkit.nnx.reseed(model, Stream(seed, step))
    optimizer.update(model, nnx.grad(loss)(model))


@nnx.jit
def count_correct(model: Tagger, batch: Batch) -> Array:
    return jnp.sum((model(batch).argmax(-1) == batch.targets) & batch.mask)


def accuracy(model: Tagger, sentences: list[Example], batch_words: int) -> float:
    model = nnx.view(model, deterministic=True)
    batches = make_batches(sentences, batch_words, SHORTEST_BUCKET)
    return sum(int(count_correct(model, batch)) for batch in batches) / count_words(sentences)


def train(model: Tagger, data: dict[str, list[Example]], options: argparse.Namespace) -> Tagger:
    """The model of the epoch with the best accuracy on the development set."""
    epoch_batches = functools.partial(make_batches, data["train"], options.batch_words, SHORTEST_BUCKET)
    steps = options.epochs * len(epoch_batches())
    adam = optax.adam(optax.cosine_decay_schedule(options.learning_rate, steps))
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), adam), wrt=nnx.Param)

    step, shuffler = 0, np.random.default_rng(options.seed)
    best_accuracy, best_epoch, best_model = -1.0, 0, model
    with tqdm(total=steps, desc="training", mininterval=1) as progress:
        for epoch in range(1, options.epochs + 1):
            for batch in epoch_batches(shuffler):
                update(model, optimizer, batch, options.seed, step)
                step += 1
                progress.update()
            score = accuracy(model, data["dev"], options.batch_words)
            progress.set_postfix_str(f"dev accuracy {score:.2%}", refresh=False)
            if score > best_accuracy:
                best_accuracy, best_epoch, best_model = score, epoch, nnx.clone(model)
    print(f"dev UPOS accuracy: {best_accuracy:.2%}, at epoch {best_epoch}")
    return best_model


def count_words(sentences: list[Example]) -> int:
    return sum(len(tags) for _, tags in sentences)


def parse_options() -> argparse.Namespace:
    parser = inputs.make_parser(__doc__)
    add = parser.add_argument
    add("--train", type=Path, required=True, metavar="FILE", help="CoNLL-U to learn from")
    add("--dev", type=Path, required=True, metavar="FILE", help="CoNLL-U on which the best epoch is chosen")
    add("--test", type=Path, required=True, metavar="FILE", help="CoNLL-U for the final score")
    add("--features", type=inputs.count, default=128, help="width of each direction over words")
    add("--epochs", type=inputs.count, default=5, help="passes over the training set")
    add("--batch-words", type=inputs.count, default=512, help="words in a step, padding included")
    add("--dropout", type=inputs.rate, default=0.4, help="rate on the vector of each word")
    add("--learning-rate", type=inputs.positive, default=0.005, help="initial learning rate")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    splits = {split: read_sentences(getattr(options, split)) for split in ("train", "dev", "test")}
    vocabulary = Vocabulary(splits["train"])
    data = {split: list(map(vocabulary.encode, sentences)) for split, sentences in splits.items()}
    for split, sentences in data.items():
        print(f"{split}: {len(sentences):,} sentences, {count_words(sentences):,} words", flush=True)
    model = Tagger(
        vocabulary, options.features, options.dropout, nnx.Rngs(Stream(options.seed).next("params"))
    )
    model = train(model, data, options)
    print(f"test UPOS accuracy: {accuracy(model, data['test'], options.batch_words):.2%}")


if __name__ == "__main__":
    inputs.run(main)
