"""Teaches `flax.serialization` to save a `Carry`. Both Flax interfaces import this module."""

from typing import Any

from flax import serialization

from rnnkit.carry import Carry


def _to_state_dict(carry: Carry) -> dict[str, Any]:
    return serialization.to_state_dict(vars(carry))


def _from_state_dict(carry: Carry, state: dict[str, Any]) -> Carry:
    return Carry(**serialization.from_state_dict(vars(carry), state))


serialization.register_serialization_state(Carry, _to_state_dict, _from_state_dict)
