"""From Flax's own recurrent modules, against those modules."""

import operator

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import freeze

import rnnkit
from rnnkit.convert import from_flax
from tests.support.convert_helpers import BATCH, IN, LENGTHS, WIDTH, XS, dtypes, real_steps, run
from tests.support.helpers import KEY, assert_close, assert_equal, parts, random_like, random_parts


class Linen:
    api = nn

    def cell(self, kind, features=WIDTH, **options):
        return getattr(nn, kind)(features, **options)

    def randomized(self, module):
        """The arguments of `from_flax`, and a function that runs the module."""
        args = (
            [XS]
            if isinstance(module, nn.RNN | nn.Bidirectional)
            else [module.initialize_carry(KEY, (IN,)), XS[0, 0]]
        )
        variables = random_like(jax.eval_shape(module.init, KEY, *args), scale=0.4)
        return (module, variables), lambda *args, **keywords: module.apply(variables, *args, **keywords)


class NNX:
    def __init__(self):
        self.api = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def cell(self, kind, features=WIDTH, **options):
        zeros = dict.fromkeys(("kernel_init", "recurrent_kernel_init"), jax.nn.initializers.zeros)
        return getattr(self.api, kind)(IN, features, rngs=self.api.Rngs(0), **zeros | options)

    def randomized(self, module):
        params = random_like(self.api.state(module, self.api.Param), scale=0.4)
        self.api.update(module, jax.tree.map(jnp.asarray, params))
        return (module,), module


@pytest.fixture(params=[Linen, NNX])
def flax(request):
    return request.param()


CELLS = {
    "lstm": ("LSTMCell", {}),
    "optimized": ("OptimizedLSTMCell", {}),
    "gru": ("GRUCell", {}),
    "tanh": ("SimpleCell", {}),
    "relu": ("SimpleCell", {"activation_fn": nn.relu}),
    "residual": ("SimpleCell", {"residual": True}),
    "hard": ("OptimizedLSTMCell", {"gate_fn": nn.hard_sigmoid, "activation_fn": nn.relu}),
    "own": ("GRUCell", {"gate_fn": lambda x: nn.sigmoid(2 * x), "activation_fn": nn.gelu}),
}


def make_cell(flax, name):
    return flax.cell(CELLS[name][0], **CELLS[name][1])


def to_carries(state):
    return [(state["c"][i], state["h"][i]) if "c" in state else state["h"][i] for i in range(len(state["h"]))]


def assert_matches(flax, module):
    arguments, call = flax.randomized(module)
    rnn, params = from_flax(*arguments)
    state = random_parts(rnn, BATCH)
    start = tuple(to_carries(state)) if rnn.bidirectional else to_carries(state)[0]
    final, ys = call(XS, initial_carry=start, seq_lengths=LENGTHS, return_carry=True)
    if rnn.reverse and not module.keep_order:
        ys = np.stack([np.concatenate([y[:n][::-1], y[n:]]) for y, n in zip(ys, LENGTHS, strict=True)])
    our_final, our_ys = run(rnn, params, state)
    assert_close(
        (to_carries(our_final), our_ys), (list(final) if rnn.bidirectional else [final], real_steps(ys))
    )


@pytest.mark.parametrize("name", CELLS)
def test_cells_match(flax, name):
    arguments, call = flax.randomized(make_cell(flax, name))
    rnn, params = from_flax(*arguments)
    state = random_parts(rnn, BATCH)
    carry, y = rnn.step(params, rnn.initialize_carry(BATCH, **state), XS[:, 0])
    assert_close((to_carries(parts(carry))[0], y), call(to_carries(state)[0], XS[:, 0]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lstm", {}),
        ("gru", {}),
        ("optimized", {"reverse": True}),
        ("tanh", {"reverse": True}),
        ("gru", {"reverse": True, "keep_order": True}),
    ],
    ids=str,
)
def test_rnns_match(flax, name, options):
    assert_matches(flax, flax.api.RNN(make_cell(flax, name), **options))


@pytest.mark.parametrize("names", [("lstm", "optimized"), ("gru", "gru"), ("residual", "tanh")], ids="-".join)
def test_bidirectionals_match(flax, names):
    # Bidirectional overrides its layers' own `reverse`.
    forward, backward = (flax.api.RNN(make_cell(flax, name), reverse=True) for name in names)
    assert_matches(flax, flax.api.Bidirectional(forward, backward))


def test_directions_that_share_a_cell_match(flax):
    cell = make_cell(flax, "gru")
    assert_matches(flax, flax.api.Bidirectional(flax.api.RNN(cell), flax.api.RNN(cell)))


def test_the_defaults_are_recognized_under_other_names(flax):
    cell = flax.cell("GRUCell", gate_fn=lambda x: jax.nn.sigmoid(x), activation_fn=jax.lax.tanh)
    module = flax.api.Bidirectional(
        flax.api.RNN(cell),
        flax.api.RNN(make_cell(flax, "gru")),
        merge_fn=lambda *both: jnp.concatenate(both, 2),
    )
    assert_matches(flax, module)


def test_functions_are_the_same_only_if_all_their_maths_is():
    def convert(*functions):
        module = nn.Bidirectional(*(nn.RNN(nn.SimpleCell(WIDTH, activation_fn=f)) for f in functions))
        return from_flax(*Linen().randomized(module)[0])[0].cell.activation

    def scaled(scale):
        scales = np.full(WIDTH, scale, np.float32)
        return jax.jit(lambda x: jnp.broadcast_to(scales, x.shape) * x)

    assert convert(nn.relu, lambda x: nn.relu(x)) == "relu"
    assert convert(*[lambda x: nn.gelu(x, approximate=False)] * 2) == "exact_gelu"
    assert convert(first := scaled(2), scaled(2)) is first
    for other in [(scaled(2), scaled(3)), (nn.relu, lambda x: jnp.minimum(nn.relu(x), 1e6))]:
        with pytest.raises(ValueError, match="same cell"):
            convert(*other)


def test_an_activation_with_parameters_is_refused(flax):
    activation = nn.PReLU() if flax.api is nn else flax.api.PReLU()
    with pytest.raises(ValueError, match=r"(?s)activation_fn=.*PReLU.*no modules"):
        from_flax(*flax.randomized(flax.cell("SimpleCell", activation_fn=activation))[0])


@pytest.mark.parametrize(
    ("merge_fn", "merge"),
    [(jnp.add, "sum"), (operator.add, "sum"), (lambda a, b: (a + b) / 2.0, "mean")],
    ids=["jnp.add", "operator.add", "mean"],
)
def test_merges_match(merge_fn, merge):
    module = nn.Bidirectional(nn.RNN(nn.GRUCell(WIDTH)), nn.RNN(nn.GRUCell(WIDTH)), merge_fn=merge_fn)
    assert from_flax(*Linen().randomized(module)[0])[0] == rnnkit.GRU(WIDTH, bidirectional=True, merge=merge)
    if merge == "mean":
        assert_matches(Linen(), module)


def test_cells_under_remat_and_jit_match():
    assert_matches(Linen(), nn.RNN(nn.jit(nn.remat(nn.GRUCell))(WIDTH)))
    arguments, _ = Linen().randomized(nn.RNN(nn.LSTMCell(WIDTH)))
    for lift in (nn.remat, nn.jit):
        for module in (nn.RNN(lift(nn.LSTMCell)(WIDTH)), lift(nn.RNN)(nn.LSTMCell(WIDTH))):
            assert_equal(from_flax(module, arguments[1])[1], from_flax(*arguments)[1])


@pytest.mark.parametrize("param_dtype", ["float32", "bfloat16"])
def test_dtypes_are_kept(flax, param_dtype):
    zeros = {"recurrent_kernel_init": jax.nn.initializers.zeros}
    cell = flax.cell("GRUCell", dtype=jnp.bfloat16, param_dtype=jnp.dtype(param_dtype), **zeros)
    rnn, params = from_flax(*flax.randomized(cell)[0])
    assert (rnn, dtypes(params)) == (
        rnnkit.GRU(WIDTH, dtype="bfloat16", param_dtype=param_dtype),
        {param_dtype},
    )


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("LSTMCell", {"gate_fn": lambda x: x[..., :1]}, "gate_fn=<lambda>"),
        ("SimpleCell", {"residual": True, "dtype": jnp.bfloat16}, "residual=True"),
        ("GRUCell", {"carry_init": nn.initializers.ones}, "carry_init=ones"),
    ],
)
@pytest.mark.filterwarnings("ignore:carry_init is provided")
def test_other_maths_is_refused(flax, kind, options, message):
    arguments, _ = flax.randomized(flax.cell(kind, **options))
    with pytest.raises(ValueError, match=message):
        from_flax(*arguments)


def test_other_bidirectionals_are_refused(flax):
    def convert(backward, **options):
        module = flax.api.Bidirectional(flax.api.RNN(flax.cell("GRUCell")), flax.api.RNN(backward), **options)
        return from_flax(*flax.randomized(module)[0])

    with pytest.raises(ValueError, match="merge_fn=multiply"):
        convert(flax.cell("GRUCell"), merge_fn=jnp.multiply)
    with pytest.raises(ValueError, match="merge_fn=<lambda>"):
        convert(flax.cell("GRUCell"), merge_fn=lambda first, second: jnp.concatenate([second, first], -1))
    with pytest.raises(ValueError, match=r"forward_rnn.*features=5.*backward_rnn.*features=2"):
        convert(flax.cell("GRUCell", 2))


def test_linen_takes_variables_params_boxes_and_bound_modules():
    module = nn.RNN(
        nn.GRUCell(WIDTH, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "model")))
    )
    boxed = module.init(KEY, XS)
    rnn, params = from_flax(module, nn.unbox(boxed))
    assert_close(run(rnn, params, lengths=None)[1], module.apply(boxed, XS))
    for arguments in [(module, boxed), (module, freeze(boxed)["params"]), (module.bind(boxed),)]:
        assert_equal(from_flax(*arguments)[1], params)


def test_linen_layers_within_a_model():
    class Model(nn.Module):
        def setup(self):
            self.encoder = nn.RNN(nn.LSTMCell(WIDTH))

        @nn.compact
        def __call__(self, xs):
            return self.encoder(xs), nn.RNN(nn.GRUCell(WIDTH))(xs)

    variables = random_like(jax.eval_shape(Model().init, KEY, XS), scale=0.4)
    from_setup = from_flax(Model().bind(variables).encoder)
    from_compact = from_flax(nn.RNN(nn.GRUCell(WIDTH)), {"cell": variables["params"]["GRUCell_0"]})
    ours = tuple(run(*converted, lengths=None)[1] for converted in (from_setup, from_compact))
    assert_close(ours, Model().apply(variables, XS))
    with pytest.raises(ValueError, match=r"unknown keys 'GRUCell_0\..*lacks the keys 'cell\.ir\.kernel'"):
        from_flax(nn.RNN(nn.GRUCell(WIDTH)), variables)


def test_faulty_linen_arguments_are_refused():
    class Doubled(nn.GRUCell):
        def __call__(self, carry, inputs):
            return super().__call__(carry, 2 * inputs)

    (cell, variables), _ = Linen().randomized(nn.GRUCell(WIDTH))
    params = variables["params"]
    for arguments, message in [
        ((cell,), "holds no parameters"),
        ((nn.GRUCell(2), params), r"ir\.kernel.*\(3, 2\).*\(3, 5\)"),
        ((cell, params | {"hr": params["hn"]}), r"unknown keys 'hr\.bias'"),
        ((cell, params | {"hn": params["hr"]}), r"lacks the keys 'hn\.bias'"),
        ((Doubled(WIDTH), params), r"Doubled.*GRUCell\.__call__"),
        ((nn.remat(Doubled)(WIDTH), params), r"CheckpointDoubled.*GRUCell\.__call__"),
        ((nn.scan(nn.GRUCell, reverse=True)(WIDTH), params), r"ScanGRUCell.*nn\.scan hides its direction"),
        ((nn.map_variables(nn.GRUCell, "params")(WIDTH), params), r"Map_variablesGRUCell.*__call__"),
        ((nn.RNN(nn.MGUCell(WIDTH)), {"cell": params}), "cannot convert a MGUCell"),
        ((rnnkit.linen.RNN(rnnkit.GRUCell(WIDTH)), params), r"cannot convert a RNN of rnnkit\.linen"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_flax(*arguments)


def test_nnx_cells_with_replaced_parts():
    flax = NNX()
    cell = flax.cell("GRUCell")
    cell.dense_h = flax.api.Linear(WIDTH, 3 * WIDTH, use_bias=True, rngs=flax.api.Rngs(0))
    assert_matches(flax, flax.api.RNN(cell))
    with pytest.raises(ValueError, match="variables must be None"):
        from_flax(cell, {})
    cell.dense_h.dtype = jnp.bfloat16
    with pytest.raises(ValueError, match=r"dense_h.*dtype=bfloat16"):
        from_flax(cell)
    cell.dense_h.dtype, cell.dense_h.preferred_element_type = None, jnp.bfloat16
    with pytest.raises(ValueError, match="preferred_element_type=bfloat16"):
        from_flax(cell)
    cell.dense_h.dot_general = lambda *args, **options: jax.lax.dot_general(*args, **options).round()
    with pytest.raises(ValueError, match="dot_general"):
        from_flax(cell)
    cell.dense_i = flax.api.LoRALinear(IN, 3 * WIDTH, lora_rank=1, rngs=flax.api.Rngs(0))
    with pytest.raises(ValueError, match="LoRALinear"):
        from_flax(cell)
