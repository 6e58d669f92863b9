"""The module classes, which wrap a functional layer."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

import rnnkit.serialization  # noqa: F401
from rnnkit import layers, parameters
from rnnkit.carry import Carry
from rnnkit.cells import Cell, ElmanCell, GRUCell, LSTMCell
from rnnkit.core import validation
from rnnkit.rng import Stream, bits

try:
    from flax import nnx
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"rnnkit.nnx needs flax.nnx, which fails to import with Flax {flax.__version__} and JAX "
        f"{jax.__version__}. Flax 0.12.12 works with JAX 0.12.1 but not 0.12.2: run "
        "pip install --upgrade flax 'jax!=0.12.2'. The functional layers and rnnkit.linen are not affected."
    ) from error


Rngs = nnx.Rngs | nnx.RngStream


class RNN(nnx.Module):
    """`rnnkit.RNN` as a module. It follows `train()` and `eval()`.

    Args:
        in_features: The width of the inputs.
        cell: The gate maths, such as `rnnkit.LSTMCell(256)`.
        rngs: Its `"params"` stream draws the parameters. With dropout, the layer keeps a fork of its
            `"dropout"` stream; without, it holds no RNG state.
        params: A functional parameter tree to start from. With it, only dropout needs `rngs`.
        deterministic: The default for calls.
        **options: The keywords of `rnnkit.RNN`.

    Attributes:
        functional: The functional layer that this module runs.
    """

    def __init__(
        self,
        in_features: int,
        cell: Cell,
        *,
        rngs: nnx.Rngs | None = None,
        params: parameters.Params | None = None,
        deterministic: bool = False,
        **options: Any,
    ) -> None:
        rnn = layers.RNN(cell, **options)
        validation.check_count("in_features", in_features)
        self.in_features = in_features
        self.functional = rnn
        self.deterministic = deterministic
        layout = rnn.layout(in_features)
        if params is None:
            initializers = {role: _boxing(initializer) for role, initializer in rnn.initializers.items()}
            values = parameters.draw(layout, _stream(rngs, "params")(), initializers, rnn.param_dtype)
        else:  # Copies, so that donating the module's buffers leaves the caller's alone.
            values = jax.tree.map(jnp.array, parameters.check(params, layout, in_features))
        for name, layer in values.items():
            setattr(self, name, _to_variables(layer))
        self.rngs = _stream(rngs, "dropout").fork() if rnn.has_dropout and rngs is not None else None

    @staticmethod
    def from_functional(rnn: layers.RNN, params: parameters.Params, **changes: Any) -> "RNN":
        """The module that runs `rnn` with `params`. `changes` are constructor keywords, such as `rngs`."""
        options = layers.options_of(rnn) | changes
        return RNN(parameters.in_features_of(params), rnn.cell, params=params, **options)

    @property
    def params(self) -> parameters.Params:
        """The parameter tree of the functional layer. `nnx.update(layer, params)` sets it."""
        return {name: _to_arrays(getattr(self, name)) for name in self.functional.layout(self.in_features)}

    def initialize_carry(self, batch_shape: int | Sequence[int], **parts: ArrayLike | None) -> Carry:
        """See `rnnkit.RNN.initialize_carry`."""
        return self.functional.initialize_carry(batch_shape, **parts)

    def __call__(
        self,
        xs: validation.ArrayOrList,
        *,
        return_carry: bool = False,
        key: Array | None = None,
        deterministic: bool | None = None,
        rngs: Rngs | None = None,
        **keywords: Any,
    ) -> Any:
        """The outputs, or `(carry, outputs)` with `return_carry`. Takes the keywords of `rnnkit.RNN.apply`.

        With `return_states` it returns all three results of `apply`. Without `key`, each training call draws
        a new one: from `rngs` if given, else from the layer's stream.
        """
        validation.check_flag("return_carry", return_carry)
        results = self._run(self.functional.apply, key, deterministic, rngs, xs, **keywords)
        return results if return_carry or keywords.get("return_states") else results[1]

    def step(
        self,
        carry: Carry,
        x: validation.ArrayOrList,
        *,
        key: Array | None = None,
        deterministic: bool | None = None,
        rngs: Rngs | None = None,
        **keywords: Any,
    ) -> tuple[Carry, Array]:
        """One time step. Takes the keywords of `rnnkit.RNN.step`."""
        if key is None:
            layers.check_step_can_draw(
                self.functional, self.deterministic if deterministic is None else deterministic
            )
        return self._run(self.functional.step, key, deterministic, rngs, carry, x, **keywords)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Called by `nnx.view`.

        Args:
            deterministic: Turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _run(
        self,
        method: Callable[..., Any],
        key: Array | None,
        deterministic: bool | None,
        rngs: Rngs | None,
        *args: Any,
        **keywords: Any,
    ) -> Any:
        run = functools.partial(method, self.params, *args, **keywords)
        deterministic = self.deterministic if deterministic is None else deterministic
        validation.check_flag("deterministic", deterministic)
        if key is not None or deterministic or not self.functional.has_dropout:
            return run(key=key, deterministic=deterministic)
        stream = self.rngs if rngs is None else _stream(rngs, "dropout")
        if stream is None:
            raise ValueError(
                "this layer has dropout and no RNG stream: pass rngs= or key= to train, or call eval()"
            )
        count = stream.count[...]
        try:
            return run(key=stream())
        except (TypeError, ValueError):
            stream.count[...] = count  # A refused call moves no later mask.
            raise


class LSTM(RNN):
    """`rnnkit.LSTM` as a module."""

    def __init__(self, in_features: int, features: int, **options: Any) -> None:
        cell = layers.make_cell(LSTMCell, features, options)
        super().__init__(in_features, cell, **options)


class GRU(RNN):
    """`rnnkit.GRU` as a module."""

    def __init__(self, in_features: int, features: int, **options: Any) -> None:
        cell = layers.make_cell(GRUCell, features, options)
        super().__init__(in_features, cell, **options)


class Elman(RNN):
    """`rnnkit.Elman` as a module."""

    def __init__(self, in_features: int, features: int, **options: Any) -> None:
        cell = layers.make_cell(ElmanCell, features, options)
        super().__init__(in_features, cell, **options)


def reseed(model: Any, stream: Stream) -> None:
    """Sets every RNG stream inside an NNX model, in place, so that `(seed, step)` is its whole RNG state.

    Each tag, such as `"dropout"`, draws once at the site of that name. A module's key is that draw and the
    module's path, so adding or removing one module changes no other's masks.
    """
    if isinstance(model, nnx.State):
        raise TypeError("reseed needs the model, not its nnx.State: call it after nnx.merge")
    found = [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.RngStream)]
    drawn = {tag: stream.next(tag) for tag in sorted({node.tag for _, node in found})}
    for path, node in found:
        old = node.key[...]  # Perhaps an array of keys, one for each of several stacked modules.
        shape = jax.random.key_data(old).shape
        elements = jnp.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
        data, _ = bits.derive(bits.words_of(bits.at_path(drawn[node.tag], path)), bits.Tag.ELEMENT, elements)
        node.key[...] = jax.random.wrap_key_data(data, impl=jax.random.key_impl(old))
        node.count[...] = jnp.zeros_like(node.count[...])


def _stream(rngs: Rngs | None, name: str) -> nnx.RngStream:
    if isinstance(rngs, nnx.RngStream):
        return rngs
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), got {rngs!r}. A key goes in key=.")
    if name not in rngs and "default" not in rngs:
        raise ValueError(
            f"rngs needs a {name!r} or a default stream, as in nnx.Rngs(0), but has {list(rngs)}"
        )
    return rngs[name]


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
