"""The functional layer: its options, `init`, `apply` and `step`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float, Integer, PRNGKeyArray, Real

from rnnkit import parameters
from rnnkit.carry import Carry, Part, fresh_carry, placed_like, spatial_shape_of
from rnnkit.cells import Cell
from rnnkit.core import validation
from rnnkit.core.merging import Merge
from rnnkit.core.precision import accumulation_dtype, enabled
from rnnkit.core.validation import Lists
from rnnkit.layers import arguments, options
from rnnkit.layers.call import Call, run, run_step
from rnnkit.layers.plan import Plan
from rnnkit.parameters import Initializer, Params
from rnnkit.rng import bits


@dataclasses.dataclass(frozen=True)
class RNN:
    """A stack of recurrent layers. It is frozen and hashable, and holds no arrays.

    Attributes:
        cell: The gate maths, such as `LSTMCell(256)`, or a list with a cell for each layer.
        num_layers: How many layers are stacked. By default 1, or the length of a list of cells.
        residual: Each layer after the first adds its input, as it was before dropout, to its output.
        bidirectional: Runs both directions.
        merge: How every layer joins its two directions: `"concat"`, forward first, `"sum"` or `"mean"`.
        reverse: Runs from the last step to the first. Outputs still line up with inputs.
        use_bias: Whether the cell's biases exist.
        kernel_init: Draws the input kernel, one gate at a time, in float32 or wider.
        recurrent_kernel_init: Likewise for the recurrent kernel.
        bias_init: Likewise for the biases. By default zeros, or normal noise of scale 0.5 with `layer_norm`.
        dropout_rate: Dropout between layers: one rate, or a list with one for each gap.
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
        implementation: `"native"`, `"xla"`, `"parallel"`, `"pallas"`, `"cudnn"` or `"reference"` runs that
            path, or raises with the reason. None picks the fastest verified one.
    """

    cell: Cell | Sequence[Cell]
    _: dataclasses.KW_ONLY
    num_layers: int = None  # type: ignore[assignment]
    residual: bool = False
    bidirectional: bool = False
    merge: Merge = "concat"
    reverse: bool = False
    use_bias: bool = True
    kernel_init: Initializer = parameters.lecun_normal
    recurrent_kernel_init: Initializer = parameters.orthogonal
    bias_init: Initializer | None = None
    dropout_rate: float | Sequence[float] = 0.0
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
        options.normalize(self)
        options.check(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plans"}

    @functools.cached_property
    def _plans(self) -> dict[Any, Plan]:
        """Those of recent calls, by the types of their arguments."""
        return {}

    @property
    def cells(self) -> tuple[Cell, ...]:
        """The cell of each layer."""
        return self.cell if isinstance(self.cell, tuple) else (self.cell,) * self.num_layers  # type: ignore[return-value]

    @property
    def out_features(self) -> int:
        """The width of the outputs."""
        return options.output_widths(self)[-1]

    @property
    def has_dropout(self) -> bool:
        """Whether a call needs `key` or `deterministic=True`."""
        between = any(self.dropout_rate) if isinstance(self.dropout_rate, tuple) else self.dropout_rate
        return bool(between or self.weight_dropout_rate) or options.drops_by_example(self)

    @property
    def initializers(self) -> dict[str, Initializer]:
        """The initialiser for each role that a weight can have."""
        bias = jax.nn.initializers.zeros if self.bias_init is None else self.bias_init
        return {"kernel": self.kernel_init, "recurrent_kernel": self.recurrent_kernel_init, "bias": bias}

    def layout(self, in_features: int) -> parameters.Layout:
        """The parameter tree, with a description in place of each array."""
        layout, widths = {}, options.input_widths(self, in_features)
        for layer, (cell, width) in enumerate(zip(self.cells, widths, strict=True)):
            weights = {
                name: w for name, w in cell.weights(width).items() if self.use_bias or w.role != "bias"
            }
            if self.bias_init is None:  # The cells differ in their defaults.
                weights |= {
                    name: dataclasses.replace(weight, init=options.default_bias_init(cell))
                    for name, weight in weights.items()
                    if weight.role == "bias" and weight.init is None
                }
            layout[f"layer_{layer}"] = {direction: weights for direction, _ in options.directions(self)}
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
        states: Sequence[Mapping[str, ArrayLike]] | None = None,
        **parts: Part,
    ) -> Carry:
        """The cell's initial state, or the one given as `h=` and `c=` or as `states=`: see `Carry.replace`.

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
        spatial_shape = spatial_shape_of(self.cells[0].spatial_axes(), shape, example, states, parts)
        cells = [cell for cell in self.cells for _ in options.directions(self)]
        carry = fresh_carry(cells, shape, spatial_shape, dtype).replace(states=states, **parts)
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
            side_inputs: `[*batch, T, n]` for each name that a cell declares. Every layer sees them.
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
        given = Call(
            params, xs, side_inputs, initial_carry, seq_lengths, mask, resets, reset_to, key, example_ids
        )
        return run(*arguments.of_apply(self, given, time_major, deterministic, return_states))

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
        given = Call(params, x, side_inputs, carry, None, mask, reset, reset_to, key, example_ids)
        return run_step(*arguments.of_step(self, given, deterministic))
