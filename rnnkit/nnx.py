"""The layers as Flax NNX modules. `nnx.state(layer, nnx.Param)` has the functional parameter tree's paths."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import flax
import jax
from jax import Array
from jax.typing import ArrayLike

import rnnkit.serialization  # noqa: F401
from rnnkit import layers, parameters, shapes
from rnnkit.carry import Carry
from rnnkit.cells import Cell

try:
    from flax import nnx
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"rnnkit.nnx needs flax.nnx, which fails to import with Flax {flax.__version__} and JAX "
        f"{jax.__version__}. Flax 0.12.12 works with JAX 0.12.1 but not 0.12.2: run "
        "pip install --upgrade flax 'jax!=0.12.2'. The functional layers and rnnkit.linen are not affected."
    ) from error

__all__ = ["GRU", "LSTM", "RNN", "Elman"]


class RNN(nnx.Module):
    """`rnnkit.RNN` as a module. It follows `train()` and `eval()`.

    Args:
        in_features: The width of the inputs.
        cell: The gate maths, such as `rnnkit.LSTMCell(256)`.
        rngs: Its `"params"` stream draws the parameters. With dropout, the layer keeps a fork of its
            `"dropout"` stream; without, it holds no RNG state.
        deterministic: The default for calls.
        **options: The keywords of `rnnkit.RNN`.

    Attributes:
        functional: The functional layer that this module runs.
    """

    def __init__(self, in_features: int, cell: Cell, *, rngs: nnx.Rngs, **options: Any) -> None:
        self._build(layers.RNN, in_features, cell, rngs, **options)

    def _build(
        self,
        make: Any,
        in_features: int,
        first: Any,
        rngs: nnx.Rngs,
        deterministic: bool = False,
        **options: Any,
    ) -> None:
        rnn: layers.RNN = make(first, **options)
        shapes.check_count("in_features", in_features)
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), got {rngs!r}")
        self.in_features = in_features
        self.functional = rnn
        self.deterministic = deterministic
        initializers = {role: _boxing(initializer) for role, initializer in rnn.initializers.items()}
        params = parameters.draw(rnn.layout(in_features), rngs.params(), initializers, rnn.param_dtype)
        for name, layer in params.items():
            setattr(self, name, _to_variables(layer))
        self.rngs = rngs["dropout"].fork() if rnn.has_dropout else None

    @property
    def params(self) -> parameters.Params:
        """The parameter tree of the functional layer. `nnx.update(layer, params)` sets it."""
        return {name: _to_arrays(getattr(self, name)) for name in self.functional.layout(self.in_features)}

    def initialize_carry(self, batch_shape: int | Sequence[int], **parts: ArrayLike | None) -> Carry:
        """See `rnnkit.RNN.initialize_carry`."""
        return self.functional.initialize_carry(batch_shape, **parts)

    def __call__(
        self,
        xs: layers.ArrayOrList,
        *,
        return_carry: bool = False,
        key: Array | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
        **keywords: Any,
    ) -> Any:
        """The outputs, or `(carry, outputs)` with `return_carry`. Takes the keywords of `rnnkit.RNN.apply`.

        Without `key`, each training call draws a new one: from `rngs` if given, else from the layer's stream.
        """
        carry, ys = self.functional.apply(
            self.params, xs, **self._dropout(key, deterministic, rngs), **keywords
        )
        return (carry, ys) if return_carry else ys

    def step(
        self,
        carry: Carry,
        x: layers.ArrayOrList,
        *,
        key: Array | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
        **keywords: Any,
    ) -> tuple[Carry, Array]:
        """One time step. Takes the keywords of `rnnkit.RNN.step`."""
        return self.functional.step(
            self.params, carry, x, **self._dropout(key, deterministic, rngs), **keywords
        )

    def set_view(self, deterministic: bool | None = None) -> None:
        """Called by `nnx.view`.

        Args:
            deterministic: Turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _dropout(
        self, key: Array | None, deterministic: bool | None, rngs: nnx.Rngs | None
    ) -> dict[str, Any]:
        deterministic = self.deterministic if deterministic is None else deterministic
        shapes.check_flag("deterministic", deterministic)
        if key is None and self.rngs is not None and not deterministic:
            key = self.rngs() if rngs is None else rngs["dropout"]()
        return {"key": key, "deterministic": deterministic}


class LSTM(RNN):
    """`rnnkit.LSTM` as a module."""

    def __init__(self, in_features: int, features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        self._build(layers.LSTM, in_features, features, rngs, **options)


class GRU(RNN):
    """`rnnkit.GRU` as a module."""

    def __init__(self, in_features: int, features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        self._build(layers.GRU, in_features, features, rngs, **options)


class Elman(RNN):
    """`rnnkit.Elman` as a module."""

    def __init__(self, in_features: int, features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        self._build(layers.Elman, in_features, features, rngs, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Box:
    """Holds the metadata of `nnx.with_partitioning` while gates are joined. NNX's wrapper is no pytree."""

    value: Array
    metadata: Any = dataclasses.field(metadata={"static": True})


def _boxing(initializer: parameters.Initializer) -> parameters.Initializer:
    def initialize(*args: Any) -> Any:
        result = initializer(*args)
        if isinstance(result, nnx.VariableMetadata):
            return _Box(result.raw_value, dataclasses.replace(result, raw_value=None))
        return result

    return initialize


def _to_variables(tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return nnx.Dict({name: _to_variables(part) for name, part in tree.items()})
    return nnx.Param(
        dataclasses.replace(tree.metadata, raw_value=tree.value) if isinstance(tree, _Box) else tree
    )


def _to_arrays(tree: Any) -> Any:
    return {name: _to_arrays(part) for name, part in tree.items()} if isinstance(tree, Mapping) else tree[...]
