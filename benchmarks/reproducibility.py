"""Tries each library's own dropout in the same situations, and prints what holds as a Markdown table.

Run `python -m benchmarks.reproducibility`. Nothing is timed.
"""

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

from rnnkit import rng

ONES = np.ones((4, 6, 32), np.float32)
SEED, RATE = 0, 0.5


class Rnnkit:
    """Each method starts from `SEED` and returns masks. The other libraries have the same ones."""

    def drop(self, xs: np.ndarray, ids: Any = None, mask: Any = None, start: int = 0) -> Any:
        return rng.dropout(rng.Stream(SEED).next("a"), xs, RATE, example_ids=ids, mask=mask, start=start)

    def chunks(self, first: np.ndarray, second: np.ndarray, axis: int) -> Any:
        offset = {"start": first.shape[1]} if axis else {"ids": len(first) + np.arange(len(second))}
        return self.drop(first), self.drop(second, **offset)

    def three_calls(self, how: str) -> Any:
        def block(stream: rng.Stream, site: str = "a") -> jax.Array:
            return rng.dropout(stream.next(site), ONES, RATE)

        stream = rng.Stream(SEED)
        if how == "scan":
            return rng.scan(lambda stream, *_: (None, block(stream)), stream, None, length=3)[1]
        if how == "after another site":
            block(stream, "added")
        return [(rng.jit(block) if how == "jit" else block)(stream) for _ in range(3)]

    def jitted_calls(self, after_eval: bool) -> Any:
        @rng.jit(static_argnums=1)
        def block(stream: rng.Stream, train: bool) -> Any:
            return rng.dropout(stream.next("a"), ONES, RATE) if train else ONES

        if after_eval:
            block(rng.Stream(SEED), False)
        stream = rng.Stream(SEED)
        return [block(stream, True) for _ in range(3)]

    def jitted_siblings(self) -> Any:
        return rng.jit(lambda stream: [rng.dropout(stream.next(site), ONES, RATE) for site in "ab"])(
            rng.Stream(SEED)
        )


class _Block(nn.Module):
    @nn.compact
    def __call__(self, xs: Any, train: bool = True) -> jax.Array:
        return nn.Dropout(RATE, deterministic=not train)(xs)


class _Pair(nn.Module):
    first: nn.Module
    second: nn.Module

    def __call__(self) -> list[jax.Array]:
        return [self.first(ONES), self.second(ONES)]


class Linen:
    def _apply(self, body: Callable[[], Any]) -> Any:
        class Model(nn.Module):
            @nn.compact
            def __call__(self) -> Any:
                return body()

        return Model().apply({}, rngs={"dropout": jax.random.key(SEED)})

    def _each(self, make: Callable[[], Any], inputs: Any, *args: Any) -> Any:
        def body() -> Any:
            block = make()
            return [block(xs, *args) for xs in inputs]

        return self._apply(body)

    def drop(self, xs: np.ndarray, **_: Any) -> Any:
        return self._each(_Block, [xs])[0]

    def chunks(self, first: np.ndarray, second: np.ndarray, axis: int) -> Any:
        return self._each(_Block, [first, second])

    def three_calls(self, how: str) -> Any:
        def make() -> Any:
            if how == "after another site":
                _Block(name="added")(ONES)
            return (nn.jit(_Block) if how == "jit" else _Block)(name="block")

        if how == "scan":
            scan = nn.scan(lambda block, *_: (None, block(ONES)), split_rngs={"dropout": True}, length=3)
            return self._apply(lambda: scan(make(), None, None)[1])
        return self._each(make, [ONES] * 3)

    def jitted_calls(self, after_eval: bool) -> Any:
        make = functools.partial(nn.jit(_Block, static_argnums=2), name="block")  # With an empty cache.
        if after_eval:
            self._each(make, [ONES] * 3, False)
        return self._each(make, [ONES] * 3, True)

    def jitted_siblings(self) -> Any:
        return self._apply(lambda: nn.jit(_Pair)(_Block(), _Block())())


class NNX:
    def _layer(self) -> nnx.Dropout:
        return nnx.Dropout(RATE, rngs=nnx.Rngs(SEED))

    def drop(self, xs: Any, **_: Any) -> Any:
        return self._layer()(xs)

    def chunks(self, first: Any, second: Any, axis: int) -> Any:
        return [*map(self._layer(), (first, second))]

    def three_calls(self, how: str) -> Any:
        def block(layer: nnx.Dropout) -> jax.Array:
            return layer(jnp.asarray(ONES))

        rngs = nnx.Rngs(SEED)
        if how == "after another site":
            block(nnx.Dropout(RATE, rngs=rngs))
        layer = nnx.Dropout(RATE, rngs=rngs)
        if how == "scan":
            return nnx.scan(lambda layer: (layer, block(layer)), in_axes=nnx.Carry, length=3)(layer)[1]
        return [(nnx.jit(block) if how == "jit" else block)(layer) for _ in range(3)]

    def jitted_calls(self, after_eval: bool) -> Any:
        block = nnx.jit(lambda layer, train: layer(ONES, deterministic=not train), static_argnums=1)
        layer = self._layer()
        if after_eval:
            block(layer, False)
        return [block(layer, True) for _ in range(3)]

    def jitted_siblings(self) -> Any:
        rngs = nnx.Rngs(SEED)
        return nnx.jit(lambda *layers: [layer(ONES) for layer in layers])(
            *(nnx.Dropout(RATE, rngs=rngs) for _ in "ab")
        )


class PyTorch:
    """Eager, on a CPU."""

    def _each(self, *inputs: np.ndarray) -> list[np.ndarray]:
        torch.manual_seed(SEED)
        return [np.asarray(torch.nn.functional.dropout(torch.tensor(xs), RATE)) for xs in inputs]

    def drop(self, xs: np.ndarray, **_: Any) -> Any:
        return self._each(xs)[0]

    def chunks(self, first: np.ndarray, second: np.ndarray, axis: int) -> Any:
        return self._each(first, second)

    def three_calls(self, how: str) -> Any:
        if how in ("jit", "scan"):
            raise NotImplementedError
        return self._each(*[ONES] * (3 if how == "plain" else 4))[-3:]

    def jitted_calls(self, after_eval: bool) -> Any:
        raise NotImplementedError

    def jitted_siblings(self) -> Any:
        raise NotImplementedError


def _in_chunks(library: Any, axis: int) -> tuple[Any, Any]:
    return library.drop(ONES), np.concatenate(library.chunks(*np.split(ONES, 2, axis), axis), axis)


def _padded(library: Any) -> tuple[Any, Any]:
    padded = library.drop(np.ones((4, 8, 32), np.float32), mask=np.tile(np.arange(8) >= 2, (4, 1)))
    return library.drop(ONES), padded[:, 2:]


def _on_two_devices(library: Any, how: str) -> tuple[Any, Any]:
    if isinstance(library, PyTorch):
        raise NotImplementedError
    mesh, rows = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",)), jax.P("rows")

    def run(xs: Any, ids: Any) -> Any:
        return library.drop(xs, ids=ids)

    function = jax.shard_map(run, mesh=mesh, in_specs=rows, out_specs=rows) if how == "shard_map" else run
    return library.drop(ONES), jax.jit(function)(
        *jax.device_put((ONES, np.arange(4)), jax.NamedSharding(mesh, rows))
    )


def _either_threefry(library: Any) -> tuple[Any, Any]:
    if isinstance(library, PyTorch):
        raise NotImplementedError
    with jax.threefry_partitionable(False):
        legacy = library.drop(ONES)
    return library.drop(ONES), legacy


SAME: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "on a repeat": lambda library: (library.drop(ONES), library.drop(ONES)),
    "under the library's `jit`": lambda library: (library.three_calls("plain"), library.three_calls("jit")),
    "under its `scan` as in a loop": lambda library: (
        library.three_calls("plain"),
        library.three_calls("scan"),
    ),
    "after a jitted eval call": lambda library: (library.jitted_calls(False), library.jitted_calls(True)),
    "after adding dropout elsewhere": lambda library: (
        library.three_calls("plain"),
        library.three_calls("after another site"),
    ),
    "in chunks of time": functools.partial(_in_chunks, axis=1),
    "in microbatches": functools.partial(_in_chunks, axis=0),
    "with left padding": _padded,
    "under a sharded `jit`": functools.partial(_on_two_devices, how="jit"),
    "under `shard_map`": functools.partial(_on_two_devices, how="shard_map"),
    "with `jax_threefry_partitionable` off": _either_threefry,
}
DIFFERENT: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "for siblings under `jit`": lambda library: library.jitted_siblings()
}


def _verdict(situation: Callable[[Any], tuple[Any, Any]], library: Any, same: bool) -> str:
    try:
        first, second = situation(library)
    except NotImplementedError:
        return "not tried"
    return "yes" if np.array_equal(first, second) == same else "**no**"


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax", "torch")))
    print("\n| One seed gives | rnnkit | Linen | NNX | PyTorch |\n|---|---|---|---|---|")
    for same, situations in ((True, SAME), (False, DIFFERENT)):
        for name, situation in situations.items():
            verdicts = (_verdict(situation, library(), same) for library in (Rnnkit, Linen, NNX, PyTorch))
            print(f"| {'the same' if same else 'different'} masks {name} | {' | '.join(verdicts)} |")


if __name__ == "__main__":
    main()
