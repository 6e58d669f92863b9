"""Checks the arguments of `apply` and `step`, and sorts them into arrays and a static plan."""

import operator
from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from rnnkit import backends, parameters
from rnnkit.backends import explanation, machine
from rnnkit.carry import check_carry
from rnnkit.core import sharding, validation
from rnnkit.core.precision import Matmul, accumulation_dtype, common_dtype, enabled
from rnnkit.core.validation import Shape
from rnnkit.layers import dropout, options
from rnnkit.layers.call import Call
from rnnkit.layers.plan import Plan
from rnnkit.rng import auditing, masks

if TYPE_CHECKING:
    from rnnkit.layers.rnn import RNN

_MOST_PLANS = 64
_type_of = operator.attrgetter("__class__", "shape", "dtype")


def of_apply(
    rnn: "RNN", given: Call, time_major: bool, deterministic: bool, return_states: bool
) -> tuple[Plan, Call]:
    validation.check_flag("return_states", return_states)
    validation.check_flag("time_major", time_major)
    xs, axes = validation.real_array("xs", given.xs), rnn.cells[0].spatial_axes()
    if xs.ndim < 2 + axes:
        expected = (
            f"[*batch, T, *spatial, F], at least {2 + axes}" if axes else "[*batch, T, F], at least two"
        )
        raise ValueError(f"xs must have shape {expected} axes, but has shape {xs.shape}")
    time_axis = 0 if time_major else xs.ndim - 2 - axes
    call = _check_values(rnn, given, xs, axes, time_axis, deterministic)
    return _recall_or_plan(rnn, call, time_axis, bool(return_states))


def of_step(rnn: "RNN", given: Call, deterministic: bool) -> tuple[Plan, Call]:
    if rnn.bidirectional or rnn.reverse:
        kind = "bidirectional" if rnn.bidirectional else "reverse"
        raise ValueError(f"step cannot run a {kind} layer, which needs later inputs first. Use apply.")
    x, axes = validation.features_last("x", given.xs), rnn.cells[0].spatial_axes()
    if x.ndim <= axes:
        raise ValueError(f"x must have {axes} spatial axes and features, but has shape {x.shape}")
    return _recall_or_plan(rnn, _check_values(rnn, given, x, axes, None, deterministic), None, False)


def _check_values(
    rnn: "RNN", given: Call, xs: Array, axes: int, time_axis: int | None, deterministic: bool
) -> Call:
    """Checks all but the parameters and carries, on every call. A step has no `time_axis`."""
    if 0 in xs.shape[-1 - axes : -1]:
        raise ValueError(f"the input's spatial axes must not be empty, but it has shape {xs.shape}")
    validation.check_flag("deterministic", deterministic)
    active = not deterministic and rnn.has_dropout
    by_example = active and options.drops_by_example(rnn)
    batch_shape = _batch_shape(xs, axes, time_axis)
    return Call(
        given.params,
        xs,
        validation.side_inputs(given.sides, options.side_features(rnn), xs.shape[: -1 - axes]),
        given.initial_carry,
        None if time_axis is None else validation.lengths(given.seq_lengths, xs, time_axis, axes),
        validation.step_flags("mask", given.mask, xs, axes),
        validation.step_flags("reset" if time_axis is None else "resets", given.resets, xs, axes),
        given.reset_to,
        given.key if active else None,
        masks.check(given.key, given.example_ids, batch_shape, active=active, by_example=by_example),
    )


def _recall_or_plan(rnn: "RNN", call: Call, time_axis: int | None, return_states: bool) -> tuple[Plan, Call]:
    """Checking types and planning take longer than a small step, so a layer remembers what has passed.

    `signature` must hold everything that `_check_types`, `_plan` and the back ends' refusals read.
    """
    leaves, tree = jax.tree.flatten((call.params, call.xs, call.initial_carry, call.reset_to))
    try:
        signature = (
            (tree, *map(_type_of, leaves)),
            (time_axis, return_states, call.key is None, call.resets is None),
            (machine.current(), sharding.is_split(call), sharding.manual_axes()),
            (jax.enable_x64.value, jax.default_matmul_precision.value),
        )
    except AttributeError:  # A leaf is no array.
        signature = None
    if explanation.is_running() or auditing.current_site():  # They take note of every call.
        signature = None
    if plan := rnn._plans.get(signature):
        return plan, call
    checked = _check_types(rnn, call, time_axis)
    shape = (1, *call.xs.shape) if time_axis is None else call.xs.shape
    plan = _plan(rnn, checked, shape, time_axis or 0, return_states)
    # Mappings other than dicts have to be converted each time.
    if signature and operator.eq(jax.tree.structure(checked.params), jax.tree.structure(call.params)):
        if len(rnn._plans) >= _MOST_PLANS:
            rnn._plans.clear()
        rnn._plans[signature] = plan
    return plan, checked


def _check_types(rnn: "RNN", call: Call, time_axis: int | None) -> Call:
    """Checks the names, shapes and types of the parameters and carries."""
    xs, axes = call.xs, rnn.cells[0].spatial_axes()
    params = parameters.check(call.params, rnn.layout(xs.shape[-1]), xs.shape[-1])
    forms, batch_shape = options.state_forms(rnn, xs.shape[-1 - axes : -1]), _batch_shape(xs, axes, time_axis)
    if time_axis is None or call.initial_carry is not None:
        check_carry("carry" if time_axis is None else "initial_carry", call.initial_carry, forms, batch_shape)
    if call.reset_to is not None:
        check_carry("reset_to", call.reset_to, forms, batch_shape)
    return call._replace(params=params)


def _batch_shape(xs: Array, axes: int, time_axis: int | None) -> Shape:
    return (
        xs.shape[: -1 - axes] if time_axis is None else validation.without(xs.shape[: -1 - axes], time_axis)
    )


def _plan(rnn: "RNN", call: Call, shape: Shape, time_axis: int, return_states: bool) -> Plan:
    operand = enabled(common_dtype(call.xs, call.params) if rnn.dtype is None else rnn.dtype)
    states: list[Array] = jax.tree.leaves(call.initial_carry.states) if call.initial_carry else []
    accumulator = accumulation_dtype(operand, *(enabled(state.dtype) for state in states))
    drops = call.key is not None
    recurrent_rate = drops * float(rnn.recurrent_dropout_rate)
    shared: dict[str, Any] = {
        "use_bias": bool(rnn.use_bias),
        "draws_masks": drops,
        "is_sharded": sharding.is_split(call),
        "named_path": rnn.implementation is not None,
        "spatial_shape": shape[-1 - rnn.cells[0].spatial_axes() : -1],
        "resets": call.resets is not None,
        "zoneout_rate": float(rnn.zoneout_rate),
        "truncate_every": rnn.truncate_every and int(rnn.truncate_every),
        "return_states": return_states,
    }
    recurrences = tuple(
        backends.Recurrence(
            cell,
            Matmul(operand, accumulator, rnn.precision),
            time_axis,
            recurrent_dropout_rate=recurrent_rate
            if recurrent_rate and dropout.recurrent_kernels(cell)
            else 0.0,
            **shared,
        )
        for cell in rnn.cells
    )
    with explanation.one_entry_if_alike():
        implementations = tuple(
            backends.choose(rnn.implementation, recurrence, (*shape[:-1], width))
            for recurrence, width in zip(recurrences, options.input_widths(rnn, shape[-1]), strict=True)
        )
    return Plan(
        recurrences,
        implementations,
        options.directions(rnn),
        merge=rnn.merge if rnn.bidirectional else "concat",
        residual=bool(rnn.residual),
        input_rates=tuple(drops * rate for rate in options.input_rates(rnn)),
        per_sequence=rnn.dropout_mode == "sequence",
        weight_dropout_rate=drops * float(rnn.weight_dropout_rate),
        by_example=options.drops_by_example(rnn),
        checkpoint_every=rnn.checkpoint_every and int(rnn.checkpoint_every),
        audit_site=auditing.current_site(),
    )
