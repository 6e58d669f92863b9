"""The state that a layer carries from one call to the next."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Inexact, Int, Integer, Num

from rnnkit.cells import Cell, State, forms
from rnnkit.cells.forms import Form
from rnnkit.core import masking, merging, sharding, validation
from rnnkit.core.merging import Merge
from rnnkit.core.precision import accumulation_dtype
from rnnkit.core.validation import Lists, Shape

Part = Num[ArrayLike, "states *batch _"] | Sequence[ArrayLike | None] | None
"""New values for one part of every state."""

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclasses.dataclass
class _MethodOrPart:
    method: Any

    def __get__(self, carry: "Carry | None", owner: type) -> Any:
        if carry is not None and any(self.method.__name__ in state for state in carry.states):
            return carry.__getattr__(self.method.__name__)
        return self.method.__get__(carry, owner)


def _unless_a_part(method: Method) -> Method:
    """A cell may give this name to a part of its state. The method is then reached as `Carry.name(carry)`."""
    return cast(Method, _MethodOrPart(method))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Carry:
    """The state of every layer and direction, and the counters that address dropout. A pytree.

    It cannot be unpacked as a pair: Flax says `(c, h)`, others say `(h, c)`, and a swap would be silent.

    Attributes:
        states: One dict of `[*batch, features]` arrays for each layer and direction, in PyTorch's order.
        position: `[*batch]`, the real steps so far.
        segment: `[*batch]`, the resets so far.
        h: Every layer's output state, `[layers * directions, *batch, features]`. So too an LSTM's `c`, and
            each part of another cell's state. Where the layers differ in a part, reading it raises
            `ValueError`: use `states`.
    """

    states: tuple[State, ...]
    position: Int[Array, "*batch"]
    segment: Int[Array, "*batch"]

    def replace(self, *, states: Sequence[Mapping[str, ArrayLike]] | None = None, **parts: Part) -> "Carry":
        """A copy with new state. The counters are kept.

        Args:
            states: A dict for each of `self.states`, with the parts that change in it.
            **parts: `h=` or `c=`, shaped like those attributes. Where the layers differ in a part, it is a
                list instead, with an array for each of `self.states`, or None to change nothing there.
        """
        new = [dict(state) for state in self.states]
        if states is not None and not (
            self._has_one_for_each(states) and all(isinstance(s, Mapping) for s in states)
        ):
            raise TypeError(f"states must be a list of {len(new)} dicts, one for each layer and direction")
        for index, changes in enumerate(states or ()):
            for name, value in changes.items():
                new[index][name] = _replacement(f"states[{index}][{name!r}]", value, new[index], name)
        for name, given in parts.items():
            if given is None:
                continue
            if not (difference := self._difference(name)):
                stacked = _replacement(name, given, new[0], name, count=len(new))
                for index, state in enumerate(new):
                    state[name] = stacked[index]
            elif isinstance(given, Sequence) and self._has_one_for_each(given):
                for index, (state, entry) in enumerate(zip(new, given, strict=True)):
                    if entry is not None:
                        state[name] = _replacement(f"{name}[{index}]", entry, state, name)
            else:
                raise ValueError(
                    f"{name} must be a list with an array or None for each of the {len(new)} carry.states, "
                    f"because {difference}"
                )
        return Carry(tuple(new), self.position, self.segment)

    @_unless_a_part
    def take(self, rows: Integer[ArrayLike, "*rows"] | Lists) -> "Carry":
        """These rows of the first batch axis, counters included: for beam search, or a minibatch.

        Rows may repeat, and a negative one counts from the end. A traced row that does not exist is NaN.
        """
        if not (batch_shape := jnp.shape(self.position)):
            raise ValueError("take needs a carry with a batch axis, and this one has none. Use broadcast.")
        return _take(self, validation.indices("rows", rows, batch_shape[0]))

    @_unless_a_part
    def where(self, flags: Bool[ArrayLike, "*batch"] | Lists, other: "Carry") -> "Carry":
        """This carry's rows where `flags` is true, and those of `other` elsewhere, counters included."""
        batch_shape = jnp.shape(self.position)
        parts = [
            {
                name: Form(part.shape[len(batch_shape) :], jnp.iscomplexobj(part))
                for name, part in state.items()
            }
            for state in self.states
        ]
        check_carry("other", other, parts, batch_shape)
        return _where(validation.flags("flags", flags, batch_shape, "one for each row"), self, other)

    @_unless_a_part
    def broadcast(self, batch_shape: int | Sequence[int], *, like: ArrayLike | None = None) -> "Carry":
        """Repeats a carry of one row for a whole batch, differentiably: for a learned initial state.

        The batch axes broadcast as in NumPy. `like` is an input `[*batch, ...]` whose sharding the rows get.
        """
        old, new = jnp.shape(self.position), validation.batch_shape(batch_shape)
        if len(old) > len(new) or any(a not in (1, b) for a, b in zip(old[::-1], new[::-1], strict=False)):
            raise ValueError(
                f"a carry with the batch shape {old} cannot be broadcast to {new}. To repeat rows, use take."
            )
        carry = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*new, *leaf.shape[len(old) :])), self)
        return placed_like(carry, None if like is None else validation.real_array("like", like))

    @_unless_a_part
    def merge_directions(self, merge: Merge = "concat") -> "Carry":
        """A bidirectional encoder's final carry, as the initial carry of a decoder with as many layers.

        Each layer's two states become one, by `"concat"`, forward first, `"sum"` or `"mean"`. The counters
        are 0, because the decoder starts a sequence of its own.
        """
        merging.check(merge)
        forward, backward = self.states[::2], self.states[1::2]
        if jax.tree.map(jnp.shape, forward) != jax.tree.map(jnp.shape, backward):
            raise ValueError(
                "merge_directions needs the carry of a bidirectional layer, whose states come in pairs, but "
                f"this one has {jax.tree.map(jnp.shape, self.states)}"
            )
        states = jax.tree.map(functools.partial(merging.join, merge), forward, backward)
        return Carry(states, jnp.zeros_like(self.position), jnp.zeros_like(self.segment))

    def __iter__(self) -> NoReturn:
        raise TypeError("a Carry cannot be unpacked; read carry.h and carry.c, or carry.states")

    def __getattr__(self, name: str) -> Inexact[Array, "states *batch features"]:
        """Each part of the state, stacked: `[layers * directions, *batch, features]`."""
        states = vars(self).get("states", ())  # Unpickling asks before there are any.
        if name not in (names := dict.fromkeys(part for state in states for part in state)):
            raise AttributeError(f"this cell's state has no {name!r}, only {', '.join(names)}")
        if difference := self._difference(name):
            raise ValueError(
                f"carry.{name} cannot be one array, because {difference}. Read carry.states[i][{name!r}]."
            )
        return jnp.stack([state[name] for state in states])

    def _has_one_for_each(self, values: object) -> bool:
        return isinstance(values, Sequence) and len(values) == len(self.states)

    def _difference(self, name: str) -> str | None:
        """What keeps this part of the states from being stacked, if anything does."""
        kinds = [
            "complex " * jnp.iscomplexobj(state[name]) + str(state[name].shape) if name in state else "none"
            for state in self.states
        ]
        return f"the layers differ in their {name!r}: {', '.join(kinds)}" if len(set(kinds)) > 1 else None


jax.export.register_pytree_node_serialization(
    Carry, serialized_name="rnnkit.Carry", serialize_auxdata=lambda _: b"", deserialize_auxdata=lambda _: ()
)


def _part_dtype(real: np.dtype, is_complex: bool) -> np.dtype:
    return np.promote_types(real, np.complex64) if is_complex else real


def _replacement(label: str, value: object, state: State, name: str, count: int | None = None) -> Array:
    """`value` as an array that can stand for `state[name]`, or for `count` of them stacked."""
    if name not in state:
        raise ValueError(f"this cell's state has {' and '.join(map(repr, state))}, but no {name!r}")
    old = state[name]
    new = jnp.asarray(validation.real_array(label, value, or_complex=jnp.iscomplexobj(old)))
    if count is None:
        validation.check_shape(label, new.shape, old.shape, "[*batch, features]")
    else:
        validation.check_shape(
            label, new.shape, (count, *old.shape), "[layers * directions, *batch, features]"
        )
    floats = [new.dtype] if jnp.issubdtype(new.dtype, jnp.inexact) else []
    return new.astype(_part_dtype(accumulation_dtype(old.dtype, *floats), jnp.iscomplexobj(old)))


@jax.jit
def _take(carry: Carry, rows: Array) -> Carry:
    def take(carry: Carry, rows: Array) -> Carry:
        return jax.tree.map(lambda leaf: jnp.take(leaf, rows, axis=0, mode="fill"), carry)

    def spec(leaf: Array) -> jax.P:
        # A beam search keeps its number of rows, and a loop needs it to keep their sharding too.
        keeps_rows = rows.shape == leaf.shape[:1] and not any(sharding.spec_of(rows))
        own = sharding.spec_of(leaf)
        return jax.P(*(own[:1] if keeps_rows else sharding.spec_of(rows)), *own[1:])

    return sharding.compiler_sharded(take, (carry, rows), lambda: jax.tree.map(spec, carry))


@jax.jit
def _where(flags: Array, chosen: Carry, other: Carry) -> Carry:
    def select(flags: Array, first: Array, second: Array) -> Array:
        leaf = jnp.where(_by_row(flags != 0, first), first, second)
        invalid = masking.invalid_rows(0, [flags[None]], [])
        if invalid is None or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        return leaf * jnp.where(_by_row(invalid[0], leaf), np.nan, 1).astype(leaf.dtype)

    def sharded(first: Array, second: Array) -> Array:
        # A fresh carry is not sharded, so the result follows whichever argument is.
        specs = filter(any, map(sharding.spec_of, (first, second, flags)))
        return sharding.compiler_sharded(select, (flags, first, second), lambda: jax.P(*next(specs)))

    return jax.tree.map(sharded, chosen, other)


def _by_row(rows: Array, leaf: Array) -> Array:
    """An array with the batch axes, given as many axes as `leaf`."""
    return jnp.expand_dims(rows, range(rows.ndim, leaf.ndim))


def spatial_shape_of(
    axes: int, batch_shape: Shape, like: Array | None, states: Any, parts: Mapping[str, Any]
) -> Shape:
    """The sizes of a new carry's spatial axes, from an input or else from the state that is given."""
    if not axes:
        return ()
    rows: list[Any] = [] if like is not None else jax.tree.leaves(states)
    for part in parts.values():
        rows += [row for row in part if row is not None] if isinstance(part, Sequence) else []
    shapes = [np.shape(row) for row in rows]
    shapes += [part.shape[1:] for part in parts.values() if hasattr(part, "shape")]
    if like is not None:
        sizes = like.shape[len(batch_shape) : -1][-axes:]
    else:
        sizes = shapes[0][len(batch_shape) :][:axes] if shapes else ()
    if len(sizes) != axes:
        raise ValueError(
            f"this cell's state has {axes} spatial axes: for their sizes, pass an input "
            "[*batch, *spatial, F] as like="
        )
    return sizes


def fresh_carry(cells: Sequence[Cell], batch_shape: Shape, spatial_shape: Shape, dtype: np.dtype) -> Carry:
    """A carry with the initial state of each cell. No two leaves share a buffer, so it can be donated."""
    states = tuple(
        {
            name: jnp.full(
                (*batch_shape, *shape), cell.initial_state().get(name, 0), _part_dtype(dtype, is_complex)
            )
            for name, (shape, is_complex) in forms.of_state(cell, spatial_shape).items()
        }
        for cell in cells
    )
    return Carry(states, jnp.zeros(batch_shape, np.int32), jnp.zeros(batch_shape, np.int32))


def placed_like(carry: Carry, like: Array | None) -> Carry:
    """Spreads every leaf over devices as the rows of `like` are, by default as the given state's are."""
    batch_shape = carry.position.shape
    if like is not None:
        validation.check_shape(
            "the batch axes of like", like.shape[: len(batch_shape)], batch_shape, "batch_shape"
        )
    examples = jax.tree.leaves(carry.states) if like is None else [like]
    axes = sharding.manual_axes()
    if like is None and len(axes) == 1:  # A shard_map over one axis nearly always splits the batch.
        carry = sharding.vary_over(carry, axes)
    for example in examples:
        if sharding.varying_axes(example) or any(sharding.spec_of(example)):
            rows = jnp.zeros_like(example.sum(tuple(range(len(batch_shape), example.ndim))), np.int32)
            carry = jax.tree.map(functools.partial(_add_to_rows, rows), carry)
    return carry


def _add_to_rows(rows: Array, leaf: Array) -> Array:
    return leaf + _by_row(rows, leaf).astype(leaf.dtype)


def check_carry(name: str, carry: object, expected: Sequence[Mapping[str, Form]], batch_shape: Shape) -> None:
    """Raises unless `carry` has states with the `expected` parts, for this batch."""
    count, is_even = len(expected), all(parts == expected[0] for parts in expected)
    if not isinstance(carry, Carry):
        wanted, keywords = f"{count} states", "states=..."
        if is_even:
            parts = expected[0]
            wanted = " and ".join(f"{p} of shape {(count, *batch_shape, *f.shape)}" for p, f in parts.items())
            keywords = ", ".join(f"{part}=..." for part in parts)
        got = jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), carry)
        raise TypeError(
            f"{name} must be a Carry with {wanted}, got a {type(carry).__name__} of shapes {got}. "
            f"Build one with initialize_carry({batch_shape}, {keywords})."
        )
    if len(carry.states) != count:
        hint = " For a bidirectional layer's, use merge_directions()." * (len(carry.states) == 2 * count)
        raise ValueError(
            f"{name} must have {count} states, one for each layer and direction, but has "
            f"{len(carry.states)}.{hint}"
        )
    for index, (state, parts) in enumerate(zip(carry.states, expected, strict=True)):
        if state.keys() != parts.keys():
            label = name if is_even else f"{name}.states[{index}]"
            raise ValueError(f"{label} must hold {sorted(parts)} for this cell, but holds {sorted(state)}")
        for part, (shape, is_complex) in parts.items():
            label = f"{name}.{part}" if is_even else f"{name}.states[{index}][{part!r}]"
            if not is_complex and jnp.iscomplexobj(state[part]):
                raise TypeError(f"{label} must be real for this cell, got dtype {state[part].dtype}")
            if (got := state[part].shape) != (*batch_shape, *shape):
                stacked = (count,) if is_even else ()
                raise ValueError(
                    f"{label} must have shape {(*stacked, *batch_shape, *shape)} but has shape "
                    f"{(*stacked, *got)}: this call needs states of {(*batch_shape, *shape)}, not {got}. "
                    f"Build the carry with this layer's initialize_carry({batch_shape}, like=x), or repeat "
                    "one row with broadcast."
                )
    for counter in ("position", "segment"):
        dtype = jnp.result_type(getattr(carry, counter))
        if not jnp.issubdtype(dtype, jnp.integer) or dtype.itemsize < 4:  # Masks would soon repeat.
            raise TypeError(
                f"{name}.{counter} must hold 32-bit integers, got dtype {dtype}. Convert only carry.states."
            )
        validation.check_shape(
            f"{name}.{counter}", jnp.shape(getattr(carry, counter)), batch_shape, "the batch's"
        )
