"""The module classes, which wrap a functional layer."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import flax.linen as nn
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray, PyTree, Real

import rnnkit.serialization  # noqa: F401
from rnnkit import cells, layers, parameters
from rnnkit.carry import Carry
from rnnkit.cells import Cell, Weight
from rnnkit.core import validation
from rnnkit.core.validation import Lists
from rnnkit.linen.keys import own_key


def _fields(cls: Any, *more: tuple[str, Any, Any]) -> Any:
    """Linen clones and hashes modules by their fields, so each keyword of a layer or cell becomes one."""
    fields = [(field.name, field.type, field.default) for field in layers.keywords_of(cls)]
    return dataclasses.make_dataclass(f"_{cls.__name__}Options", [*more, *fields], kw_only=True)


_Options: Any = _fields(layers.RNN, *((name, bool, False) for name in layers.FLAGS))


class _Layer(nn.Module, _Options):
    def __post_init__(self) -> None:
        rnn = self.functional()  # Bad options fail where the module is made.
        object.__setattr__(self, "num_layers", rnn.num_layers)
        layers.flags_of(self, **dict.fromkeys(layers.FLAGS))
        for field in dataclasses.fields(self):
            if isinstance(value := getattr(self, field.name), list):  # A module has to be hashable.
                object.__setattr__(self, field.name, tuple(value))
        super().__post_init__()

    @nn.nowrap
    def functional(self) -> layers.RNN:
        """The functional layer that this module runs."""
        return layers.RNN(self._make_cell(), **self._keywords(layers.RNN))

    @nn.nowrap
    def initialize_carry(self, batch_shape: int | Sequence[int], **keywords: Any) -> Carry:
        """See `rnnkit.RNN.initialize_carry`. It needs no variables."""
        return self.functional().initialize_carry(batch_shape, **keywords)

    @nn.compact
    def __call__(
        self,
        xs: Real[ArrayLike, "*batch time features"] | Lists,
        *,
        return_carry: bool | None = None,
        return_states: bool | None = None,
        time_major: bool | None = None,
        key: PRNGKeyArray | None = None,
        deterministic: bool | None = None,
        **keywords: Any,
    ) -> Any:
        """The outputs, or `(carry, outputs)` with `return_carry`. Takes the keywords of `rnnkit.RNN.apply`.

        With `return_states` it returns all three results of `apply`. Without `key`, each call draws
        a new one from the `"dropout"` stream.
        """
        flags = layers.flags_of(
            self,
            deterministic=deterministic,
            time_major=time_major,
            return_carry=return_carry,
            return_states=return_states,
        )
        return_carry = flags.pop("return_carry")
        rnn, inputs = self.functional(), validation.features_last("xs", xs)
        params = self._params(rnn, inputs.shape[-1])
        results = rnn.apply(
            params, inputs, key=self._key(rnn, key, flags["deterministic"]), **flags, **keywords
        )
        return results if return_carry or flags["return_states"] else results[1]

    @nn.compact
    def step(
        self,
        carry: Carry,
        x: Real[ArrayLike, "*batch features"] | Lists,
        *,
        key: PRNGKeyArray | None = None,
        deterministic: bool | None = None,
        **keywords: Any,
    ) -> tuple[Carry, Float[Array, "*batch out_features"]]:
        """One time step. Takes the keywords of `rnnkit.RNN.step`."""
        (deterministic,) = layers.flags_of(self, deterministic=deterministic).values()
        rnn, inputs = self.functional(), validation.features_last("x", x)
        if key is None and not self.is_initializing():
            layers.check_step_can_draw(rnn, deterministic)
        params = self._params(rnn, inputs.shape[-1])
        key = self._key(rnn, key, deterministic)
        return rnn.step(params, carry, inputs, key=key, deterministic=deterministic, **keywords)

    @nn.nowrap
    def _make_cell(self) -> Cell | Sequence[Cell]:
        raise NotImplementedError

    @nn.nowrap
    def _keywords(self, cls: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in layers.keywords_of(cls)}

    @nn.nowrap
    def _params(self, rnn: layers.RNN, in_features: int) -> parameters.Params:
        def draw(layout: PyTree[Weight], key: Array) -> PyTree[Array]:
            return parameters.draw(layout, own_key(self, key, "params"), rnn.initializers, rnn.param_dtype)

        if self.has_variable("params", f"layer_{rnn.num_layers}"):
            raise ValueError(f"the variables hold more layers than num_layers={rnn.num_layers}")
        # `param` would trace the initialisers on every call, to check shapes that `apply` checks anyway.
        return {
            name: nn.meta.unbox(self.get_variable("params", name))
            if self.has_variable("params", name)
            else self.param(name, functools.partial(draw, layout))
            for name, layout in rnn.layout(in_features).items()
        }

    @nn.nowrap
    def _key(self, rnn: layers.RNN, key: Array | None, deterministic: bool) -> Array | None:
        """The caller's key, or else one from the `"dropout"` stream if the call needs it."""
        wanted = key is None and rnn.has_dropout and not deterministic
        # nn.jit replays the number of draws that it saw first, whatever the arguments are now. So every
        # call draws once, used or not. As for nn.Dropout, `init` may fall back on the "params" stream.
        if self.has_rng("dropout") or (wanted and self.has_rng("params") and self.is_initializing()):
            drawn = self.make_rng("dropout")
            key = own_key(self, drawn, "dropout" if self.has_rng("dropout") else "params") if wanted else key
        elif wanted:
            raise ValueError(
                f"{'/'.join(self.path) or type(self).__name__} has dropout: pass rngs={{'dropout': key}} to "
                "apply or key= to the layer to train, or deterministic=True to turn dropout off"
            )
        return key


class RNN(_Layer):
    """`rnnkit.RNN` as a module, with the same keywords.

    `deterministic`, `time_major`, `return_carry` and `return_states` set the defaults for calls.
    """

    cell: Cell | Sequence[Cell]

    @classmethod
    def from_functional(cls, rnn: layers.RNN, **changes: Any) -> "RNN":
        """The module that runs `rnn`. Its variables are `{"params": params}`."""
        return cls(rnn.cell, **layers.options_of(rnn) | changes)

    @nn.nowrap
    def _make_cell(self) -> Cell | Sequence[Cell]:
        return self.cell


class _Shorthand(_Layer):
    features: layers.Features
    _kind: ClassVar[type[Cell]]

    @nn.nowrap
    def _make_cell(self) -> Cell | Sequence[Cell]:
        own = [field.name for field in dataclasses.fields(self._kind) if field.name != "features"]
        return layers.make_cells(self._kind, self.features, {name: getattr(self, name) for name in own})


def _shorthand(kind: type[Cell]) -> Any:
    """The base of a module whose fields are `features`, and the keywords of this cell and of the layer."""
    return type(f"_{kind.__name__}Options", (_Shorthand, _fields(kind)), {"_kind": kind})


class LSTM(_shorthand(cells.LSTMCell)):  # type: ignore[misc]
    """`rnnkit.LSTM` as a module."""


class GRU(_shorthand(cells.GRUCell)):  # type: ignore[misc]
    """`rnnkit.GRU` as a module."""


class Elman(_shorthand(cells.ElmanCell)):  # type: ignore[misc]
    """`rnnkit.Elman` as a module."""


class MinGRU(_shorthand(cells.MinGRUCell)):  # type: ignore[misc]
    """`rnnkit.MinGRU` as a module."""


class LRU(_shorthand(cells.LRUCell)):  # type: ignore[misc]
    """`rnnkit.LRU` as a module."""


class SLSTM(_shorthand(cells.SLSTMCell)):  # type: ignore[misc]
    """`rnnkit.SLSTM` as a module."""


class ConvLSTM(_shorthand(cells.ConvLSTMCell)):  # type: ignore[misc]
    """`rnnkit.ConvLSTM` as a module."""

    kernel_size: Sequence[int]
