"""The functional layers: options, `init`, `apply` and `step`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float, Integer, PRNGKeyArray, Real

from rnnkit import backends, parameters
from rnnkit.carry import Carry, check_carry, fresh_carry, placed_like
from rnnkit.cells import Cell, ElmanCell, GRUCell, LSTMCell, checks, forms
from rnnkit.core import callers, sharding, validation
from rnnkit.core.precision import Matmul, accumulation_dtype, common_dtype, enabled
from rnnkit.core.validation import Lists
from rnnkit.layers import dropout
from rnnkit.layers.call import Call, run, run_step
from rnnkit.layers.plan import Plan
from rnnkit.parameters import Initializer, Params
from rnnkit.rng import auditing, bits, masks

_RATES = "dropout_rate", "input_dropout_rate", "recurrent_dropout_rate", "weight_dropout_rate", "zoneout_rate"

FLAGS = "deterministic", "time_major", "return_carry", "return_states"
"""The static flags of a module's call. Constructors take them too, because Flax's transforms may not."""


@dataclasses.dataclass(frozen=True)
class RNN:
    """A stack of recurrent layers. It is frozen and hashable, and holds no arrays.

    Attributes:
        cell: The gate maths, such as `LSTMCell(256)`.
        num_layers: How many layers are stacked.
        bidirectional: Runs both directions and concatenates their outputs, forward first.
        reverse: Runs from the last step to the first. Outputs still line up with inputs.
        use_bias: Whether the cell's biases exist.
        kernel_init: Draws the input kernel, one gate at a time, in float32 or wider.
        recurrent_kernel_init: Likewise for the recurrent kernel.
        bias_init: Likewise for the biases. By default zeros, or normal noise of scale 0.5 with `layer_norm`.
        dropout_rate: Dropout between layers.
        input_dropout_rate: Dropout on the first layer's input.
        dropout_mode: For those two. `"step"` draws a new mask at each step, `"sequence"` one for all steps.
        recurrent_dropout_rate: Dropout on `h` as it enters the recurrent matmul, one mask for each sequence.
        weight_dropout_rate: DropConnect on the recurrent kernel, one mask for the whole batch.
        zoneout_rate: The probability that a unit of the state keeps its old value at a step. A deterministic
            call takes the expectation.
        truncate_every: No gradient passes through the state after every so many real steps of a call.
        checkpoint_every: The backward pass recomputes windows of this many steps, to save memory.
        dtype: The type of matmul operands and outputs; by default that of inputs and parameters together.
            Sums, gates and state are always float32 or wider.
        param_dtype: The type that `init` gives the parameters.
        precision: The matmul precision, as in `jax.lax.dot_general`.
        implementation: `"native"`, `"xla"`, `"pallas"`, `"cudnn"` or `"reference"` runs that path, or raises
            with the reason. None picks the fastest verified one.
    """

    cell: Cell
    _: dataclasses.KW_ONLY
    num_layers: int = 1
    bidirectional: bool = False
    reverse: bool = False
    use_bias: bool = True
    kernel_init: Initializer = parameters.lecun_normal
    recurrent_kernel_init: Initializer = parameters.orthogonal
    bias_init: Initializer | None = None
    dropout_rate: float = 0.0
    input_dropout_rate: float = 0.0
    dropout_mode: Literal["step", "sequence"] = "step"
    recurrent_dropout_rate: float = 0.0
    weight_dropout_rate: float = 0.0
    zoneout_rate: float = 0.0
    truncate_every: int | None = None
    checkpoint_every: int | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    implementation: str | None = None

    def __post_init__(self) -> None:
        checks.check_declarations(self.cell)
        validation.check_count("num_layers", self.num_layers)
        for name in ("bidirectional", "reverse", "use_bias"):
            validation.check_flag(name, getattr(self, name))
        if self.bias_init is None:
            noisy = getattr(self.cell, "layer_norm", False)
            object.__setattr__(
                self, "bias_init", parameters.noisy_bias if noisy else jax.nn.initializers.zeros
            )
        for role, initializer in self.initializers.items():
            if not callable(initializer):
                raise TypeError(f"{role}_init must be a function of (key, shape, dtype), got {initializer!r}")
        for name in _RATES:
            validation.check_rate(name, getattr(self, name))
        validation.check_choice("dropout_mode", self.dropout_mode, ("step", "sequence"))
        for name in ("truncate_every", "checkpoint_every"):
            if getattr(self, name) is not None:
                validation.check_count(name, getattr(self, name))
        for name in ("recurrent_dropout_rate", "weight_dropout_rate"):
            if getattr(self, name) and not dropout.recurrent_kernels(self.cell):
                raise ValueError(
                    f"{name} needs a weight with the role 'recurrent_kernel'; {self.cell} has none"
                )
        if self.recurrent_dropout_rate and "h" not in self.cell.state_features():
            raise ValueError(f"recurrent_dropout_rate acts on the state's 'h', and {self.cell} has none")
        validation.check_choice("implementation", self.implementation, (None, *backends.BACKENDS))
        validation.check_precision(self.precision)
        # One spelling of each type, so that equal layers hash equally.
        object.__setattr__(self, "param_dtype", validation.float_dtype("param_dtype", self.param_dtype))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", validation.float_dtype("dtype", self.dtype))
        if self.bidirectional and self.reverse:
            raise ValueError("bidirectional=True already runs in reverse; leave reverse=False")
        if self.dropout_rate and self.num_layers == 1:
            callers.warn(
                "dropout_rate acts between layers, so it does nothing with num_layers=1. For dropout on the "
                "input, use input_dropout_rate."
            )

    @property
    def out_features(self) -> int:
        """The width of the outputs."""
        return self.cell.output_features() * len(self._directions)

    @property
    def has_dropout(self) -> bool:
        """Whether a call needs `key` or `deterministic=True`."""
        return any(getattr(self, name) for name in _RATES)

    @property
    def initializers(self) -> dict[str, Initializer]:
        """The initialiser for each role that a weight can have."""
        return {role: getattr(self, f"{role}_init") for role in ("kernel", "recurrent_kernel", "bias")}

    def layout(self, in_features: int) -> parameters.Layout:
        """The parameter tree, with a description in place of each array."""
        layout = {}
        for layer in range(self.num_layers):
            weights = self.cell.weights(self.out_features if layer else in_features)
            weights = {name: w for name, w in weights.items() if self.use_bias or w.role != "bias"}
            layout[f"layer_{layer}"] = {direction: weights for direction, _ in self._directions}
        return layout

    def init(self, key: PRNGKeyArray, in_features: int) -> Params:
        """Initial parameters for inputs of width `in_features`, as nested dicts of arrays."""
        bits.check_key("key", key)
        validation.check_count("in_features", in_features)
        return parameters.draw(self.layout(in_features), key, self.initializers, self.param_dtype)

    def initialize_carry(
        self,
        batch_shape: int | Sequence[int],
        *,
        like: ArrayLike | None = None,
        **parts: Real[ArrayLike, "states *batch _"] | None,
    ) -> Carry:
        """The cell's initial state, or `h=` and `c=` shaped `[layers * directions, *batch, features]`.

        `lax.scan` needs a carry to start with the type that it will have. For that, `like` takes an input
        `[*batch, ...]`, from which the carry gets its sharding and, if that is float64, its precision. A
        cell with spatial axes takes their sizes from `like`, or from a given part.
        """
        shape = validation.batch_shape(batch_shape)
        dtypes = [self.param_dtype if self.dtype is None else self.dtype]
        example = None if like is None else validation.real_array("like", like)
        if example is not None and self.dtype is None and jnp.issubdtype(example.dtype, jnp.floating):
            dtypes.append(example.dtype)
        dtype = enabled(accumulation_dtype(*dtypes))
        axes = self.cell.spatial_axes()
        known = [
            np.shape(part)[1 + len(shape) :][:axes] for part in parts.values() if axes and part is not None
        ]
        spatial_shape = self._spatial_shape(example) if example is not None else known[0] if known else ()
        if len(spatial_shape) != axes:
            raise ValueError(
                f"this cell's state has {axes} spatial axes: pass an input as like=, for their sizes"
            )
        carry = fresh_carry(self.cell, self._num_states, shape, spatial_shape, dtype).replace(**parts)
        return placed_like(carry, example)

    def apply(
        self,
        params: Params,
        xs: Real[ArrayLike, "*batch time features"] | Lists,
        *,
        side_inputs: Mapping[str, Real[ArrayLike, "*batch time _"]] | None = None,
        initial_carry: Carry | None = None,
        seq_lengths: Integer[ArrayLike, "*batch"] | Lists | None = None,
        mask: Bool[ArrayLike, "*batch time"] | Lists | None = None,
        resets: Bool[ArrayLike, "*batch time"] | Lists | None = None,
        reset_to: Carry | None = None,
        time_major: bool = False,
        key: PRNGKeyArray | None = None,
        deterministic: bool = False,
        example_ids: Integer[ArrayLike, "*batch"] | Lists | None = None,
        return_states: bool = False,
    ) -> Any:
        """Runs whole sequences.

        Args:
            params: From `init`.
            xs: `[*batch, T, F]`, with any number of batch axes. A cell's spatial axes come before F.
            side_inputs: `[*batch, T, n]` for each name that the cell declares. Every layer sees them.
            initial_carry: By default the cell's initial state, which for the built-in cells is zeros.
            seq_lengths: `[*batch]`. Steps from here on are padding. Traced values are clamped to `[0, T]`.
            mask: `[*batch, T]`, true at real steps. Other steps output 0 and leave the state untouched.
            resets: `[*batch, T]`, true where a new segment starts.
            reset_to: The carry whose state a reset restores. By default the cell's initial state.
            time_major: T is the first axis of `xs`, `side_inputs`, `mask`, `resets` and the outputs.
            key: One JAX key, for dropout.
            deterministic: Turns dropout off.
            example_ids: `[*batch]`, which example each row is, for dropout. By default the row's number.
            return_states: Also returns the carry after every step.

        Returns:
            The final carry, and outputs of shape `[*batch, T, out_features]`. With `return_states`, a third
            result is a carry whose batch axes are those of `xs` but its last.
        """
        validation.check_flag("return_states", return_states)
        validation.check_flag("time_major", time_major)
        inputs = validation.real_array("xs", xs)
        axes = self.cell.spatial_axes()
        if not (steps_shape := inputs.shape[: -1 - axes]):
            expected = (
                f"[*batch, T, *spatial, F], at least {2 + axes}" if axes else "[*batch, T, F], at least two"
            )
            raise ValueError(f"xs must have shape {expected} axes, but has shape {inputs.shape}")
        time_axis = 0 if time_major else len(steps_shape) - 1
        batch_shape = validation.without(steps_shape, time_axis)
        call = Call(
            params=self._check_params(params, inputs),
            xs=inputs,
            sides=validation.side_inputs(side_inputs, self.cell.side_features(), steps_shape),
            initial_carry=self._check_carry("initial_carry", initial_carry, batch_shape, inputs),
            seq_lengths=validation.lengths(seq_lengths, inputs, time_axis, axes),
            mask=validation.step_flags("mask", mask, inputs, axes),
            resets=validation.step_flags("resets", resets, inputs, axes),
            reset_to=self._check_carry("reset_to", reset_to, batch_shape, inputs),
            **self._check_dropout(key, deterministic, example_ids, batch_shape),
        )
        return run(self._plan(call, inputs.shape, time_axis, bool(return_states)), call)

    def step(
        self,
        params: Params,
        carry: Carry,
        x: Real[ArrayLike, "*batch features"] | Lists,
        *,
        side_inputs: Mapping[str, Real[ArrayLike, "*batch _"]] | None = None,
        mask: Bool[ArrayLike, "*batch"] | Lists | None = None,
        reset: Bool[ArrayLike, "*batch"] | Lists | None = None,
        reset_to: Carry | None = None,
        key: PRNGKeyArray | None = None,
        deterministic: bool = False,
        example_ids: Integer[ArrayLike, "*batch"] | Lists | None = None,
    ) -> tuple[Carry, Float[Array, "*batch out_features"]]:
        """One time step of `apply`: `x` is `[*batch, F]`, and `mask` and `reset` are `[*batch]`.

        Pass the same `key` at every step to get the masks of `apply`. The carry counts the steps.
        """
        if self.bidirectional or self.reverse:
            kind = "bidirectional" if self.bidirectional else "reverse"
            raise ValueError(f"step cannot run a {kind} layer, which needs later inputs first. Use apply.")
        inputs = validation.features_last("x", x)
        if inputs.ndim <= (axes := self.cell.spatial_axes()):
            raise ValueError(f"x must have {axes} spatial axes and features, but has shape {inputs.shape}")
        batch_shape = inputs.shape[: -1 - axes]
        check_carry("carry", carry, self._forms(inputs), self._num_states, batch_shape)
        call = Call(
            params=self._check_params(params, inputs),
            xs=inputs,
            sides=validation.side_inputs(side_inputs, self.cell.side_features(), batch_shape),
            initial_carry=carry,
            seq_lengths=None,
            mask=validation.step_flags("mask", mask, inputs, axes),
            resets=validation.step_flags("reset", reset, inputs, axes),
            reset_to=self._check_carry("reset_to", reset_to, batch_shape, inputs),
            **self._check_dropout(key, deterministic, example_ids, batch_shape),
        )
        return run_step(self._plan(call, (1, *inputs.shape), time_axis=0), call)

    @property
    def _directions(self) -> tuple[tuple[str, bool], ...]:
        if self.bidirectional:
            return ("forward", False), ("backward", True)
        return (("forward", bool(self.reverse)),)

    @property
    def _num_states(self) -> int:
        return self.num_layers * len(self._directions)

    def _check_params(self, params: Params, inputs: Array) -> Params:
        return parameters.check(params, self.layout(inputs.shape[-1]), inputs.shape[-1])

    def _spatial_shape(self, inputs: Array) -> validation.Shape:
        return inputs.shape[-1 - self.cell.spatial_axes() : -1]

    def _forms(self, inputs: Array) -> dict[str, forms.Form]:
        return forms.of_state(self.cell, self._spatial_shape(inputs))

    def _check_carry(
        self, name: str, given: Carry | None, batch_shape: validation.Shape, inputs: Array
    ) -> Carry | None:
        if given is not None:
            check_carry(name, given, self._forms(inputs), self._num_states, batch_shape)
        return given

    def _check_dropout(
        self, key: Array | None, deterministic: bool, example_ids: object, batch_shape: validation.Shape
    ) -> dict[str, Any]:
        """The key and the ids, or None for both when nothing is dropped."""
        validation.check_flag("deterministic", deterministic)
        active = self.has_dropout and not deterministic
        by_example = active and self._drops_by_example
        ids = masks.check(key, example_ids, batch_shape, active=active, by_example=by_example)
        return {"key": key if active else None, "example_ids": ids}

    @property
    def _input_rates(self) -> tuple[float, ...]:
        return float(self.input_dropout_rate), *[float(self.dropout_rate)] * (self.num_layers - 1)

    @property
    def _drops_by_example(self) -> bool:
        return bool(any(self._input_rates) or self.recurrent_dropout_rate or self.zoneout_rate)

    def _plan(self, call: Call, shape: validation.Shape, time_axis: int, return_states: bool = False) -> Plan:
        operand = enabled(common_dtype(call.xs, call.params) if self.dtype is None else self.dtype)
        states = jax.tree.leaves(call.initial_carry.states) if call.initial_carry else []
        accumulator = accumulation_dtype(operand, *(enabled(state.dtype) for state in states))
        drops = call.key is not None
        recurrence = backends.Recurrence(
            self.cell,
            Matmul(operand, accumulator, self.precision),
            time_axis,
            use_bias=bool(self.use_bias),
            draws_masks=drops,
            is_sharded=sharding.is_split(call),
            named_path=self.implementation is not None,
            later_in_features=self.out_features if self.num_layers > 1 else None,
            spatial_shape=self._spatial_shape(call.xs),
            resets=call.resets is not None,
            recurrent_dropout_rate=drops * float(self.recurrent_dropout_rate),
            zoneout_rate=float(self.zoneout_rate),
            truncate_every=self.truncate_every and int(self.truncate_every),
            return_states=return_states,
        )
        return Plan(
            recurrence,
            backends.choose(self.implementation, recurrence, shape),
            self._directions,
            input_rates=tuple(drops * rate for rate in self._input_rates),
            per_sequence=self.dropout_mode == "sequence",
            weight_dropout_rate=drops * float(self.weight_dropout_rate),
            by_example=self._drops_by_example,
            checkpoint_every=self.checkpoint_every and int(self.checkpoint_every),
            audit_site=auditing.current_site(),
        )


def LSTM(features: int, **options: Any) -> RNN:
    """`RNN(LSTMCell(features, ...), ...)`, from the keywords of both."""
    return _shorthand(LSTMCell, features, options)


def GRU(features: int, **options: Any) -> RNN:
    """`RNN(GRUCell(features, ...), ...)`, from the keywords of both."""
    return _shorthand(GRUCell, features, options)


def Elman(features: int, **options: Any) -> RNN:
    """`RNN(ElmanCell(features, ...), ...)`, from the keywords of both."""
    return _shorthand(ElmanCell, features, options)


def keywords_of(cls: Any) -> list[dataclasses.Field[Any]]:
    """The keyword options of a cell class, or of `RNN`."""
    return [field for field in dataclasses.fields(cls) if field.kw_only]


def options_of(rnn: object) -> dict[str, Any]:
    """The keywords that make this layer from its cell."""
    if not isinstance(rnn, RNN):
        raise TypeError(f"rnn must be a functional layer, such as rnnkit.LSTM(256), got {rnn!r}")
    return {field.name: getattr(rnn, field.name) for field in keywords_of(RNN)}


def flags_of(module: object, **given: bool | None) -> dict[str, Any]:
    """The static flags of a module's call. Where one is None, the module's attribute stands in."""
    flags = {name: getattr(module, name) if flag is None else flag for name, flag in given.items()}
    for name, flag in flags.items():
        validation.check_flag(name, flag)
    return flags


def check_step_can_draw(rnn: RNN, deterministic: bool) -> None:
    """Refuses a module's `step` that would draw a new key where a mask has to last."""
    on_inputs = rnn.dropout_mode == "sequence" and any(rnn._input_rates)
    if not deterministic and (on_inputs or rnn.recurrent_dropout_rate or rnn.weight_dropout_rate):
        raise ValueError(
            "this layer has masks that last for a whole sequence, and a new key at each step would change "
            "them: pass the same key= to every step, or deterministic=True to turn dropout off"
        )


def make_cell(cls: type[Cell], features: int, options: dict[str, Any]) -> Cell:
    """A cell with those of `options` that are its own. They are removed from `options`."""
    names = [field.name for field in keywords_of(cls) if field.name in options]
    return cls(features, **{name: options.pop(name) for name in names})


def _shorthand(cls: type[Cell], features: int, options: dict[str, Any]) -> RNN:
    cell = make_cell(cls, features, options)
    return RNN(cell, **options)
