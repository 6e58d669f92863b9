"""Checks the arguments of `apply` and `step`, and sorts them into arrays and a static plan."""

from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from rnnkit import backends, parameters
from rnnkit.backends import explanation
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
    call = _check(rnn, given._replace(xs=xs), time_axis, deterministic)
    return _plan(rnn, call, xs.shape, time_axis, bool(return_states)), call


def of_step(rnn: "RNN", given: Call, deterministic: bool) -> tuple[Plan, Call]:
    if rnn.bidirectional or rnn.reverse:
        kind = "bidirectional" if rnn.bidirectional else "reverse"
        raise ValueError(f"step cannot run a {kind} layer, which needs later inputs first. Use apply.")
    x, axes = validation.features_last("x", given.xs), rnn.cells[0].spatial_axes()
    if x.ndim <= axes:
        raise ValueError(f"x must have {axes} spatial axes and features, but has shape {x.shape}")
    call = _check(rnn, given._replace(xs=x), None, deterministic)
    return _plan(rnn, call, (1, *x.shape), 0, False), call


def _check(rnn: "RNN", given: Call, time_axis: int | None, deterministic: bool) -> Call:
    """The arguments as arrays. A step has no `time_axis`. The key stays only if something is dropped."""
    xs, axes, is_step = given.xs, rnn.cells[0].spatial_axes(), time_axis is None
    steps_shape = xs.shape[: -1 - axes]
    batch_shape = steps_shape if time_axis is None else validation.without(steps_shape, time_axis)
    params = parameters.check(given.params, rnn.layout(xs.shape[-1]), xs.shape[-1])
    forms = options.state_forms(rnn, xs.shape[-1 - axes : -1])
    if is_step or given.initial_carry is not None:
        check_carry("carry" if is_step else "initial_carry", given.initial_carry, forms, batch_shape)
    if given.reset_to is not None:
        check_carry("reset_to", given.reset_to, forms, batch_shape)
    validation.check_flag("deterministic", deterministic)
    active = rnn.has_dropout and not deterministic
    by_example = active and options.drops_by_example(rnn)
    return given._replace(
        params=params,
        sides=validation.side_inputs(given.sides, options.side_features(rnn), steps_shape),
        seq_lengths=None if time_axis is None else validation.lengths(given.seq_lengths, xs, time_axis, axes),
        mask=validation.step_flags("mask", given.mask, xs, axes),
        resets=validation.step_flags("reset" if is_step else "resets", given.resets, xs, axes),
        key=given.key if active else None,
        example_ids=masks.check(
            given.key, given.example_ids, batch_shape, active=active, by_example=by_example
        ),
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
