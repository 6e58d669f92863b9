"""A cell that reads what it was not given is told what it has."""

import dataclasses

import pytest

import rnnkit
from tests.support.helpers import normal, random_params


@dataclasses.dataclass(frozen=True)
class Reading(rnnkit.ElmanCell):
    place: str = "vectors"
    name: str = "recurrent_kernel"

    def prepare(self, products, vectors, ops):
        return (vectors[self.name],) if self.place == "prepare" else products

    def update(self, state, inputs, vectors, ops):
        return {"h": (state if self.place == "state" else vectors)[self.name]}


@pytest.mark.parametrize(
    ("place", "name"), [("vectors", "recurrent_kernel"), ("prepare", "bias"), ("state", "c")]
)
def test_the_error_names_the_cause(place, name, implementation):
    rnn = rnnkit.RNN(Reading(3, place, name), implementation=implementation)
    with pytest.raises(ValueError, match=f"Reading reads '{name}', but vectors has .*ops.dot"):
        rnn.apply(random_params(rnn, 2), normal(0, 2, 4, 2))
