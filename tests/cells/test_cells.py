"""Users' own cells."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support.cells import MemoryCell, MinGRUCell, OddCell, SLSTMCell
from tests.support.helpers import KEY, REGULARIZED, assert_close, assert_equal, normal, random_params, score

XS = normal(0, 2, 6, 3)


def cell_with(update=None, **members):
    def plain(self, state, inputs, vectors, ops):
        total = inputs[0] + ops.dot("recurrent_kernel", state["h"], 1)[0]
        return {"h": ops.tanh(total)} if update is None else update(total, ops)

    return type("Mine", (rnnkit.Cell,), {"gates": 1, "update": plain} | members)(4)


class Leaky(rnnkit.Cell):
    """It has no weights, so its input is as wide as its state."""

    def weights(self, in_features):
        return {}

    def update(self, state, inputs, vectors, ops):
        return {"h": 0.5 * state["h"] + inputs[0]}


@pytest.mark.parametrize(
    "cell",
    [
        Leaky(4),
        OddCell(4),
        *(
            pytest.param(cell, marks=pytest.mark.slow)
            for cell in (MemoryCell(4), rnnkit.SLSTMCell(4, num_heads=2), rnnkit.ConvLSTMCell(2, (3, 2)))
        ),
    ],
    ids=lambda cell: type(cell).__name__,
)
def test_unusual_cells_are_valid(cell):
    rnnkit.testing.assert_valid_cell(cell)


@jax.custom_jvp
def wrong_slope(x):
    return jnp.tanh(x)


wrong_slope.defjvps(lambda tangent, result, x: tangent)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda a, ops: {"h": ops.tanh(a - a.mean(0, keepdims=True))}, "in microbatches"),
        (lambda a, ops: {"h": wrong_slope(a)}, "from finite differences"),
        (lambda a, ops: {"h": jnp.log(a)}, "is not finite"),
    ],
    ids=["mixes rows", "wrong derivative", "nan"],
)
def test_a_faulty_cell_is_found(update, message):
    with pytest.raises(AssertionError, match=message):
        rnnkit.testing.assert_valid_cell(cell_with(update))


def test_a_wrong_derivative_by_a_side_input_is_found():
    class Faulty(Leaky):
        def side_features(self):
            return {"gap": 1}

        def update(self, state, inputs, vectors, ops):
            return {"h": wrong_slope(inputs[1]) * state["h"] + inputs[0]}

    with pytest.raises(AssertionError, match="from finite differences"):
        rnnkit.testing.assert_valid_cell(Faulty(2))


def test_an_odd_cell_takes_every_regulariser():
    def gradients(implementation):
        rnn = rnnkit.RNN(OddCell(4), checkpoint_every=4, implementation=implementation, **REGULARIZED)
        return jax.jit(jax.grad(lambda params: score(rnn.apply(params, XS, key=KEY))))(random_params(rnn, 3))

    assert_close(gradients(None), gradients("reference"))


def test_a_cells_own_initial_state_starts_and_restarts_a_sequence():
    rnn = rnnkit.RNN(OddCell(4), num_layers=2)
    params, start = random_params(rnn, 3), rnn.initialize_carry(2)
    assert_equal((start.memory, start.h), (np.full((2, 2, 2), 0.5), np.zeros((2, 2, 4))))
    assert_equal(
        pickle.loads(pickle.dumps(start)).replace(memory=start.h[..., :2]).memory, np.zeros((2, 2, 2))
    )
    ys = rnn.apply(params, XS, resets=np.tile(np.arange(6) == 3, (2, 1)))[1]
    assert_close(ys[:, 3:], rnn.apply(params, XS[:, 3:], initial_carry=start)[1])


def test_both_flax_wrappers_run_a_users_cell():
    layer = rnnkit.linen.RNN(SLSTMCell(4), bidirectional=True)
    variables = layer.init(KEY, XS)
    expected = layer.functional().apply(variables["params"], XS)
    assert_equal(layer.apply(variables, XS, return_carry=True), expected)
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    module = rnnkit.nnx.RNN(3, SLSTMCell(4), bidirectional=True, rngs=nnx.Rngs(0))
    nnx.update(module, variables["params"])
    assert_equal(module(XS, return_carry=True), expected)


class HidesASetting(MinGRUCell):
    def __init__(self, features, leak):
        super().__init__(features)
        self.leak = leak


@dataclasses.dataclass(frozen=True)
class HoldsAList(MinGRUCell):
    leaks: list


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HidesASetting(4, 0.5), r"attributes \['leak'\], which its == ignores"),
        (lambda: HoldsAList(4, [0.5]), "HoldsAList must be hashable"),
        (lambda: cell_with(gates=None), "Mine.gates must be an integer"),
        (lambda: cell_with(state_features=lambda self: {"y": 4}), "must name 'h'"),
        (lambda: cell_with(state_features=lambda self: {"h": 4, "position": 1}), "and none of"),
        (lambda: cell_with(initial_state=lambda self: {"n": 1}), r"initial_state\(\) names \['n'\]"),
        (lambda: cell_with(weights=lambda self, n: {"w": rnnkit.Weight("one", (4,))}), "the role of"),
        (
            lambda: cell_with(weights=lambda self, n: {"u": rnnkit.Weight("recurrent_kernel", (4,))}),
            "a matrix",
        ),
        (lambda: cell_with(state_features=lambda self: {"h": (4, 0)}), r"\['h'\] must be at least 1"),
        (lambda: cell_with(side_features=lambda self: {"gap": 1}), r"side_inputs must hold \['gap'\]"),
        (lambda: cell_with(output=lambda self, state, *_: state["h"] * 1j), "output must be float32"),
        (lambda: cell_with(output_features=lambda self: 3), r"output must be float32\[2, 3\]"),
        (lambda: cell_with(lambda a, ops: {"h": a * 1j}), "but returned {'h': 'complex64.*such as 0j"),
        (lambda: cell_with(output_features=4), "Mine.output_features must be a method"),
        (lambda: cell_with(side_features=lambda self: ["gap"]), r"side_features\(\) must return a dict"),
        (lambda: cell_with(spatial_axes=lambda self: (3, 3)), r"spatial_axes\(\) must be a number of axes"),
        (lambda: cell_with(lambda a, ops: {"h": ops.dot("recurrent_kernel", a[..., :3], 1)[0]}), "dot needs"),
        (
            lambda: cell_with(arrange=lambda self, p: p | {"kernel": 1j * p["kernel"]}),
            "matrices must be real",
        ),
        (
            lambda: cell_with(lambda a, ops: {"h": ops.block_dot("recurrent_kernel", a[..., :3], 1)[0]}),
            "block_dot needs",
        ),
        (
            lambda: cell_with(lambda a, ops: {"h": ops.convolve("recurrent_kernel", a[..., :3], 1)[0]}),
            "convolve needs",
        ),
        (lambda: cell_with(arrange=lambda self, params: params | {"s": 2.0}), r"unlike \['s'\]"),
        (lambda: cell_with(prepare=lambda self, x, *_: (x[0][..., :1],)), "prepare must keep the shapes"),
        (
            lambda: cell_with(prepare=lambda self, x, _, ops: ops.dot("recurrent_kernel", x[0], 1)),
            "Only update",
        ),
        (lambda: cell_with(lambda a, ops: (a, a)), "update must return a dict .* but returned a tuple"),
        (lambda: cell_with(lambda a, ops: {"h": a[..., :1]}), r"returned {'h': 'float32\[2, 1\]'}"),
        (
            lambda: cell_with(lambda a, ops: {"h": ops.dot("U", a, 1)[0]}),
            "multiplies by 'U', but its matrices",
        ),
    ],
)
def test_a_broken_rule_is_named(make, message):
    def run():
        rnn = rnnkit.RNN(make())
        rnn.apply(random_params(rnn, 3), XS)

    with pytest.raises((TypeError, ValueError), match=message):
        run()


def test_an_operation_that_ops_lacks_is_named():
    rnn = rnnkit.RNN(cell_with(lambda a, ops: {"h": ops.exp(a)}))
    with pytest.raises(AttributeError, match="ops has no 'exp'"):
        rnn.apply(random_params(rnn, 3), XS)


@pytest.mark.parametrize(
    ("init", "message"),
    [(1.0, "init of Mine.*must be a function"), (lambda key, shape, _: np.full(shape, 1j), "must be real")],
)
def test_an_initialiser_that_cannot_draw_a_weight_is_refused(init, message):
    cell = cell_with(weights=lambda self, n: {"w": rnnkit.Weight("elementwise", (4,), init=init)})
    with pytest.raises(TypeError, match=message):
        rnnkit.RNN(cell).init(KEY, 4)


def test_a_weight_keeps_the_key_of_a_bias_that_is_left_out():
    shared = rnnkit.Weight("elementwise", (4,), init=jax.random.normal, key_of="b")
    cell = cell_with(weights=lambda self, n: {"b": rnnkit.Weight("bias", (4,)), "w": shared})
    whole = rnnkit.RNN(cell, bias_init=jax.random.normal).init(KEY, 4)["layer_0"]["forward"]
    assert_equal(rnnkit.RNN(cell, use_bias=False).init(KEY, 4)["layer_0"]["forward"], {"w": whole["b"]})


@pytest.mark.parametrize(("state", "width"), [({"h": (2,)}, 2), ({"h": (2, 3)}, 4), ({"c": 2}, 4)])
def test_the_default_widths_are_that_of_h_if_it_is_a_vector(state, width):
    rnn = rnnkit.RNN(cell_with(state_features=lambda self: state, output=lambda *_: None))
    assert (rnn.out_features, rnn.cell.weights(3)["recurrent_kernel"].shape) == (width, (width, 4))


def test_a_complex_number_of_any_type_makes_a_part_complex():
    rnn = rnnkit.RNN(cell_with(initial_state=lambda self: {"h": np.complex64(1j)}))
    assert_equal(rnn.initialize_carry(()).h, np.full((1, 4), 1j, np.complex64))


@pytest.mark.parametrize("rate", ["recurrent_dropout_rate", "weight_dropout_rate"])
def test_dropout_with_nothing_to_act_on_is_refused(rate):
    with pytest.raises(ValueError, match=f"{rate} needs a weight with the role 'recurrent_kernel'"):
        rnnkit.RNN(MinGRUCell(4), **{rate: 0.1})


def test_recurrent_dropout_that_would_miss_a_renamed_matrix_is_refused():
    class Renaming(rnnkit.GRUCell):
        def recurrent_matrices(self):
            return ("other_kernel",)

    rnn = rnnkit.RNN(Renaming(4), recurrent_dropout_rate=0.5)
    with pytest.raises(
        ValueError, match=r"multiplies by \['recurrent_kernel'\]. Override recurrent_matrices"
    ):
        rnn.apply(random_params(rnn, 3), XS, key=KEY)
