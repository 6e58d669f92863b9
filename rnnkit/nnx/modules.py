"""The module classes, which wrap a functional layer."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import flax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray, PyTree, Real

import rnnkit.serialization  # noqa: F401
from rnnkit import cells, layers, parameters
from rnnkit.carry import Carry
from rnnkit.cells import Cell, Weight
from rnnkit.core import validation
from rnnkit.core.validation import Lists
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

    Every option is also an attribute, and setting it takes effect at the next call. One that shaped or drew
    the parameters, such as `num_layers` or `kernel_init`, cannot change, and raises `AttributeError`.

    Args:
        in_features: The width of the inputs.
        cell: The gate maths, such as `rnnkit.LSTMCell(256)`, or a list with a cell for each layer.
        rngs: Its `"params"` stream draws the parameters. With dropout, the layer keeps a fork of its
            `"dropout"` stream; without, it holds no RNG state.
        params: A functional parameter tree to start from. With it, only dropout needs `rngs`.
        **options: The keywords of `rnnkit.RNN`; and `deterministic`, `time_major`, `return_carry` and
            `return_states`, which set the defaults for calls.

    Attributes:
        functional: The functional layer that this module runs.
    """

    functional: layers.RNN
    deterministic = time_major = return_carry = return_states = False

    def __init__(
        self,
        in_features: int,
        cell: Cell | Sequence[Cell],
        *,
        rngs: nnx.Rngs | None = None,
        params: parameters.Params | None = None,
        **options: Any,
    ) -> None:
        flags = layers.flags_of(self, **{name: options.pop(name, None) for name in layers.FLAGS})
        rnn = layers.RNN(cell, **options)
        validation.check_count("in_features", in_features)
        self.in_features = in_features
        self.functional = rnn
        for name, flag in flags.items():
            setattr(self, name, flag)
        layout = rnn.layout(in_features)
        if params is None:
            initializers = {role: _boxing(initializer) for role, initializer in rnn.initializers.items()}
            values = parameters.draw(layout, _stream(rngs, "params")(), initializers, rnn.param_dtype)
        else:  # Copies, so that donating the module's buffers leaves the caller's alone.
            values = jax.tree.map(jnp.array, parameters.check(params, layout, in_features))
        for name, layer in values.items():
            setattr(self, name, _to_variables(layer))
        self.rngs = _stream(rngs, "dropout").fork() if rnn.has_dropout and rngs is not None else None

    @classmethod
    def from_functional(cls, rnn: layers.RNN, params: parameters.Params, **changes: Any) -> "RNN":
        """The module that runs `rnn` with `params`. `changes` are constructor keywords, such as `rngs`."""
        options = layers.options_of(rnn) | changes
        if "in_features" not in options:
            options["in_features"] = parameters.in_features_of(params, rnn.cells[0])
        return RNN(cell=rnn.cell, params=params, **options)

    @property
    def params(self) -> parameters.Params:
        """The parameter tree of the functional layer. `nnx.update(layer, params)` sets it."""
        layout = self.functional.layout(self.in_features)
        return {name: _to_arrays(getattr(self, name), part) for name, part in layout.items()}

    def initialize_carry(self, batch_shape: int | Sequence[int], **keywords: Any) -> Carry:
        """See `rnnkit.RNN.initialize_carry`."""
        return self.functional.initialize_carry(batch_shape, **keywords)

    def __call__(
        self,
        xs: Real[ArrayLike, "*batch time features"] | Lists,
        *,
        return_carry: bool | None = None,
        return_states: bool | None = None,
        time_major: bool | None = None,
        key: PRNGKeyArray | None = None,
        deterministic: bool | None = None,
        rngs: Rngs | None = None,
        **keywords: Any,
    ) -> Any:
        """The outputs, or `(carry, outputs)` with `return_carry`. Takes the keywords of `rnnkit.RNN.apply`.

        With `return_states` it returns all three results of `apply`. Without `key`, each training call draws
        a new one: from `rngs` if given, else from the layer's stream.
        """
        flags = layers.flags_of(
            self,
            deterministic=deterministic,
            time_major=time_major,
            return_carry=return_carry,
            return_states=return_states,
        )
        return_carry = flags.pop("return_carry")
        results = self._run(self.functional.apply, key, rngs, xs, **flags, **keywords)
        return results if return_carry or flags["return_states"] else results[1]

    def step(
        self,
        carry: Carry,
        x: Real[ArrayLike, "*batch features"] | Lists,
        *,
        key: PRNGKeyArray | None = None,
        deterministic: bool | None = None,
        rngs: Rngs | None = None,
        **keywords: Any,
    ) -> tuple[Carry, Float[Array, "*batch out_features"]]:
        """One time step. Takes the keywords of `rnnkit.RNN.step`."""
        flags = layers.flags_of(self, deterministic=deterministic)
        if key is None:
            layers.check_step_can_draw(self.functional, **flags)
        return self._run(self.functional.step, key, rngs, carry, x, **flags, **keywords)

    def set_view(self, **settings: Any) -> None:
        # For nnx.view. With a docstring here, nnx.view_info would demand an entry for every keyword.
        for name, value in settings.items():
            if value is not None or name not in layers.FLAGS:
                setattr(self, name, value)

    # nnx.view passes on the keywords that the signature names. Given `**settings`, it would hide every typo.
    vars(set_view)["__signature__"] = inspect.Signature(
        [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
            for name in ("self", *layers.FLAGS, *(field.name for field in layers.keywords_of(layers.RNN)))
        ]
    )

    def __getattr__(self, name: str) -> Any:
        if (rnn := vars(self).get("functional")) is not None and _has_option(rnn, name):
            return getattr(rnn, name)
        if rnn is None or not (values := [getattr(c, name) for c in rnn.cells if _has_option(c, name)]):
            return object.__getattribute__(self, name)  # Raises the usual error.
        return values[0] if len(set(values)) == 1 else tuple(values)

    def __setattr__(self, name: str, value: Any) -> None:
        if (old := vars(self).get("functional")) is None:
            return super().__setattr__(name, value)
        new, in_features = old, self.in_features
        if name == "functional":
            new = value
        elif name == "in_features":
            in_features = value
        elif _has_option(old, name):
            new = dataclasses.replace(old, **{name: value})
        elif any(_has_option(cell, name) for cell in old.cells):
            new = _with_cell_option(old, name, value)
        else:
            return super().__setattr__(name, value)
        if _parameter_recipe(new, in_features) != _parameter_recipe(old, self.in_features):
            raise AttributeError(
                f"{name} cannot change to {value!r}, because this layer's parameters were made with "
                f"{getattr(self, name)!r}. Make a new layer."
            )
        return super().__setattr__("functional", new)

    def _run(
        self,
        method: Callable[..., Any],
        key: Array | None,
        rngs: Rngs | None,
        *args: Any,
        deterministic: bool,
        **keywords: Any,
    ) -> Any:
        run = functools.partial(method, self.params, *args, **keywords)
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


class _Shorthand(RNN):
    _kind: ClassVar[type[Cell]]

    def __init__(self, in_features: int, features: layers.Features, **options: Any) -> None:
        cell = layers.make_cells(self._kind, features, options)
        super().__init__(in_features, cell, **options)


class LSTM(_Shorthand):
    """`rnnkit.LSTM` as a module."""

    _kind = cells.LSTMCell


class GRU(_Shorthand):
    """`rnnkit.GRU` as a module."""

    _kind = cells.GRUCell


class Elman(_Shorthand):
    """`rnnkit.Elman` as a module."""

    _kind = cells.ElmanCell


class MinGRU(_Shorthand):
    """`rnnkit.MinGRU` as a module."""

    _kind = cells.MinGRUCell


class LRU(_Shorthand):
    """`rnnkit.LRU` as a module."""

    _kind = cells.LRUCell


class SLSTM(_Shorthand):
    """`rnnkit.SLSTM` as a module."""

    _kind = cells.SLSTMCell


class ConvLSTM(_Shorthand):
    """`rnnkit.ConvLSTM` as a module."""

    _kind = cells.ConvLSTMCell

    def __init__(
        self, in_features: int, features: layers.Features, kernel_size: Sequence[int], **options: Any
    ) -> None:
        super().__init__(in_features, features, kernel_size=kernel_size, **options)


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


def _has_option(owner: layers.RNN | Cell, name: str) -> bool:
    return any(field.name == name for field in dataclasses.fields(owner))


def _with_cell_option(rnn: layers.RNN, name: str, value: Any) -> layers.RNN:
    """The layer with this value in every cell that has the option. `features` may have one for each."""
    by_layer = name == "features" and isinstance(value, Sequence) and len(value) == rnn.num_layers
    changed = [
        dataclasses.replace(cell, **{name: value[layer] if by_layer else value})
        if _has_option(cell, name)
        else cell
        for layer, cell in enumerate(rnn.cells)
    ]
    return dataclasses.replace(
        rnn, cell=changed[0] if isinstance(rnn.cell, Cell) and not by_layer else changed
    )


def _parameter_recipe(rnn: layers.RNN, in_features: int) -> tuple[object, ...]:
    """All that decides the names, shapes, types and initial values of the parameters."""
    layout = rnn.layout(in_features)
    # A weight's own initialiser is a new function each time, so its program stands for it.
    own = [weight for weight in jax.tree.leaves(layout) if weight.init]
    program = jax.make_jaxpr(lambda: [w.init(jax.random.key(0), w.block, np.float32) for w in own])()
    return layout, str(program), rnn.initializers, rnn.param_dtype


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


def _to_variables(tree: PyTree) -> nnx.Dict | nnx.Param:
    if isinstance(tree, Mapping):
        return nnx.Dict({name: _to_variables(part) for name, part in tree.items()})
    return nnx.Param(
        dataclasses.replace(tree.metadata, raw_value=tree.value) if isinstance(tree, _Box) else tree
    )


def _to_arrays(tree: Any, layout: PyTree[Weight]) -> PyTree[Array]:
    """The names come from `layout`, because under `nnx.tabulate` `nnx.Dict.items` recurses without end."""
    if isinstance(layout, Weight):
        return tree[...]
    return {name: _to_arrays(tree[name], part) for name, part in layout.items()}
