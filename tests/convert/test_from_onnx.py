"""From ONNX, against onnxruntime, and ONNX's reference for the layout that onnxruntime lacks."""

import tracemalloc

import numpy as np
import pytest

import rnnkit
from rnnkit.convert import from_onnx, to_onnx
from tests.support.convert_helpers import BATCH, IN, LENGTHS, STEPS, WIDTH, XS, run, serve
from tests.support.helpers import assert_close, assert_equal, normal, random_params

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
helper = onnx.helper
make_node = helper.make_node
pytestmark = pytest.mark.slow

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
KINDS = {
    "lstm": ("LSTM", {}),
    "peepholes": ("LSTM", {"peepholes": True}),
    "gru": ("GRU", {"linear_before_reset": 1}),
    "gru_before": ("GRU", {}),
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"relu": True}),
}
DIRECTIONS = ["forward", "reverse", "bidirectional"]


def constant(name, value):
    return make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.asarray(value)))


def recurrent(
    operator, name, x="X", extra=(), *, width=IN, bias=True, peepholes=False, relu=False, **attributes
):
    """A node with random weights, after the `Constant` nodes that hold them."""
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = GATES[operator] * WIDTH
    shapes = {"W": (rows, width), "R": (rows, WIDTH), "B": (2 * rows,), "P": (3 * WIDTH,)}
    rng = np.random.default_rng(list(name.encode()))
    nodes = [constant(f"{name}.{k}", rng.normal(0, 0.4, (count, *s)).astype("f")) for k, s in shapes.items()]
    inputs = [x, f"{name}.W", f"{name}.R", f"{name}.B" * bias, *extra]
    if peepholes:
        inputs += [""] * (7 - len(inputs)) + [f"{name}.P"]
    if relu:
        attributes["activations"] = ["Relu"] * count
    outputs = [f"{name}.{part}" for part in ("Y", "h", "c")[: 2 + (operator == "LSTM")]]
    return [*nodes, make_node(operator, inputs, outputs, name, **{"hidden_size": WIDTH} | attributes)]


def make_model(nodes, inputs=None, outputs=None, opset=17, **options):
    def described(name, value):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)

    inputs = [described(name, value) for name, value in (inputs or {"X": XS.swapaxes(0, 1)}).items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in outputs or nodes[-1].output]
    graph = helper.make_graph(nodes, "test", inputs, outputs)
    opsets = [helper.make_opsetid(name, 1 if name else opset) for name in ("", "com.microsoft", "own")]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8, **options)


def body(nodes, inputs=(), outputs=None):
    """The graph inside an `If`, `Loop` or `Scan`."""
    names = inputs, outputs or nodes[-1].output[:1]
    return helper.make_graph(nodes, "body", *([*map(helper.make_empty_tensor_value_info, n)] for n in names))


def batch_major(ys):
    return ys.transpose(2, 0, 1, 3).reshape(BATCH, STEPS, -1)


def assert_outputs_match(model, converted, **feeds):
    ys = serve(model).run(None, {"X": XS.swapaxes(0, 1), **feeds})[0]
    assert_close(run(*converted, lengths=None)[1], batch_major(ys))


def random_state(operator, direction):
    shape = 1 + (direction == "bidirectional"), BATCH, WIDTH
    return {name: normal(seed, *shape) for seed, name in enumerate("hc" if operator == "LSTM" else "h")}


def assert_node_matches(operator, direction, **options):
    state = random_state(operator, direction)
    feeds = {"X": XS.swapaxes(0, 1), "lengths": LENGTHS, **state}
    model = make_model(recurrent(operator, "a", extra=list(feeds)[1:], direction=direction, **options), feeds)
    ys, *finals = serve(model).run(None, feeds)
    assert_close(run(*from_onnx(model), state), (dict(zip(state, finals, strict=True)), batch_major(ys)))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_nodes_match_onnxruntime(kind, direction):
    assert_node_matches(KINDS[kind][0], direction, **KINDS[kind][1])


@pytest.mark.parametrize(
    ("kind", "names", "alphas", "betas"),
    [
        ("lstm", "HardSigmoid Tanh Tanh", [], []),
        ("lstm", "Sigmoid LeakyRelu Elu", [], []),
        ("lstm", "HardSigmoid Softsign ScaledTanh", [0.3, 1.5], [0.4, 0.7]),
        ("peepholes", "Sigmoid Elu Affine", [0.6, 0.5], [0.1]),
        ("gru", "HardSigmoid Relu", [0.25], [0.6]),
        ("gru", "Sigmoid ThresholdedRelu", [0.3], []),
        ("gru_before", "Softsign Softplus", [], []),
        ("tanh", "LeakyRelu", [0.2], []),
        ("tanh", "ScaledTanh", [1.7], [0.6]),
        ("tanh", "Sigmoid", [], []),
    ],
    ids=str,
)
def test_activations_match_onnxruntime(kind, names, alphas, betas):
    operator, options = KINDS[kind]
    given = {"activations": names.split(), "activation_alpha": alphas, "activation_beta": betas}
    assert_node_matches(operator, "bidirectional", **options, **{k: 2 * v for k, v in given.items() if v})


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["peepholes", "gru", "gru_before", "relu"])
def test_clipping_matches_onnxruntime(kind, bias):
    assert_node_matches(KINDS[kind][0], "forward", clip=0.4, bias=bias, **KINDS[kind][1])


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("kind", ["peepholes", "gru_before", "tanh"])
def test_batch_major_nodes_match_the_reference(kind, direction):
    from onnx.reference import ReferenceEvaluator

    operator, options = KINDS[kind]
    state = random_state(operator, direction)
    feeds = {"X": XS, **{name: part.swapaxes(0, 1) for name, part in state.items()}}
    model = make_model(
        recurrent(operator, "a", extra=["", *state], direction=direction, layout=1, **options), feeds
    )
    ys, *finals = ReferenceEvaluator(model).run(None, feeds)
    finals = {name: part.swapaxes(0, 1) for name, part in zip(state, finals, strict=True)}
    assert_close(
        run(*from_onnx(model), state, lengths=np.full(BATCH, STEPS)), (finals, ys.reshape(BATCH, STEPS, -1))
    )


@pytest.mark.parametrize(("linear_before_reset", "expected"), [(1, 0.380797), (0, 0.482014)])
def test_the_two_grus_place_the_recurrent_candidate_bias_differently(linear_before_reset, expected):
    zeros, bias = constant("zeros", np.zeros((1, 3, 1), "f")), constant("B", np.float32([[0, 0, 0, 0, 0, 2]]))
    node = make_node("GRU", ["X", "zeros", "zeros", "B"], ["Y"], linear_before_reset=linear_before_reset)
    rnn, params = from_onnx(make_model([zeros, bias, node], {"X": np.zeros((1, 1, 1), "f")}))
    np.testing.assert_allclose(rnn.apply(params, np.zeros((1, 1)))[0].h, [[expected]], atol=1e-6)


@pytest.mark.parametrize(
    ("operator", "attributes", "message"),
    [
        ("LSTM", {"clip": -1.0}, "clip=-1.0"),
        ("LSTM", {"input_forget": 1}, "input_forget=1"),
        ("LSTM", {"activations": ["Swish", "Tanh", "Tanh"]}, "Swish"),
        ("LSTM", {"activations": ["Sigmoid", "Tanh"]}, "3 for each direction"),
        ("GRU", {"activations": ["Sigmoid", "ThresholdedRelu"]}, "ThresholdedRelu has no activation_alpha"),
        ("GRU", {"activations": ["Sigmoid", "Affine"], "activation_alpha": [2.0]}, "no activation_beta"),
        (
            "GRU",
            {"direction": "bidirectional", "activations": ["Sigmoid", "Tanh", "Sigmoid", "Relu"]},
            "same cell.*'tanh'.*backward.*'relu'",
        ),
        ("RNN", {"activations": ["LeakyRelu"]}, "LeakyRelu has no activation_alpha"),
        ("RNN", {"direction": "bidirectional", "activations": ["Relu", "Tanh"]}, "same cell.*'relu'.*'tanh'"),
        ("RNN", {"direction": "bidirectional", "activations": ["Relu"]}, "for each direction"),
        ("GRU", {"direction": "sideways"}, "sideways"),
        ("GRU", {"hidden_size": 4}, r"W of GRU node 'a' must have shape \(1, 12, 3\).*\(1, 15, 3\)"),
    ],
)
def test_other_maths_is_refused(operator, attributes, message):
    with pytest.raises(ValueError, match=message):
        from_onnx(make_model(recurrent(operator, "a", **attributes)))


def test_defaults_may_be_spelled_out():
    attributes = {"activations": ["sigmoid", "Tanh", "Tanh"], "input_forget": 0, "activation_alpha": [0.5]}
    model = make_model(recurrent("LSTM", "a", bias=False, **attributes))
    assert from_onnx(model)[0] == rnnkit.LSTM(WIDTH, use_bias=False)
    assert_outputs_match(model, from_onnx(model))


@pytest.mark.parametrize("opset", [11, 17])
def test_computed_weights_are_folded(opset):
    *weights, node = recurrent("GRU", "a")
    node.input[1] = "W"
    axes = {"axes": [0]} if opset < 13 else {}
    computed = [
        constant("half", normal(0, IN, 3 * WIDTH).astype(np.float16)),
        make_node("Cast", ["half"], ["wide"], to=onnx.TensorProto.FLOAT),
        make_node("Transpose", ["wide"], ["flat"]),
        make_node("Identity", ["flat"], ["same"]),
        constant("axes", [0]),
        make_node("Unsqueeze", ["same"] if axes else ["same", "axes"], ["W"], **axes),
    ]
    model = make_model([*weights, *computed, node], opset=opset)
    assert_outputs_match(model, from_onnx(model))


@pytest.mark.parametrize("source", ["input", "random"])
def test_weights_that_are_not_stored_are_refused(source):
    _, *rest = recurrent("RNN", "a")
    drawn = [make_node("RandomNormal", [], ["given"], shape=[1, WIDTH, IN])] if source == "random" else []
    inputs = {"X": XS} if drawn else {"X": XS, "given": normal(0, 1, WIDTH, IN)}
    with pytest.raises(ValueError, match=r"W of RNN node 'a' is not stored.*'given'"):
        from_onnx(make_model([*drawn, make_node("Identity", ["given"], ["a.W"]), *rest], inputs))


@pytest.mark.parametrize("domain", ["", "com.microsoft"])
def test_quantised_weights_are_computed_or_refused_by_their_operator(domain):
    _, *rest = recurrent("GRU", "a")
    stored = [constant("q", np.int8(20 * normal(0, 1, 3 * WIDTH, IN))), constant("scale", np.float32(0.02))]
    model = make_model(
        [*stored, make_node("DequantizeLinear", ["q", "scale"], ["a.W"], domain=domain), *rest]
    )
    if domain:
        with pytest.raises(ValueError, match=r"W of GRU.*com\.microsoft\.DequantizeLinear"):
            from_onnx(model)
    else:
        assert_outputs_match(model, from_onnx(model))


@pytest.mark.parametrize("where", ["branch", "sparse", "gathered"])
def test_a_stored_state_is_found_wherever_it_is_kept(where):
    def model(value):
        state = np.full((1, BATCH, WIDTH), value, "f")
        branch = body([constant("inner", state)])
        nodes = {
            "branch": [
                constant("flag", True),
                make_node("If", ["flag"], ["h"], then_branch=branch, else_branch=branch),
            ],
            "sparse": [],
            "gathered": [
                constant("table", [state] * 2),
                constant("row", [1]),
                make_node("GatherND", ["table", "row"], ["h"]),
            ],
        }
        model = make_model(nodes[where] + recurrent("GRU", "a", extra=["", "h"]))
        if where == "sparse":
            values, indices = (
                onnx.numpy_helper.from_array(a, "h") for a in (np.float32([value]), np.int64([7]))
            )
            model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, state.shape))
        return model

    assert_outputs_match(model(0), from_onnx(model(0)))
    with pytest.raises(ValueError, match="initial_h that is stored"):
        from_onnx(model(1))


@pytest.mark.parametrize("how", ["Expand", "ConstantOfShape"])
def test_a_stored_initial_state_is_not_dropped_silently(how):
    def model(value):
        filled = np.full(1, value, "f")
        state = [
            constant("one", [1]),
            constant("width", [WIDTH]),
            constant("learned", filled),
            make_node("Shape", ["X"], ["batch"], start=1, end=2),
            make_node("Concat", ["one", "batch", "width"], ["shape"], axis=0),
            make_node("Expand", ["learned", "shape"], ["h"])
            if how == "Expand"
            else make_node(how, ["shape"], ["h"], value=onnx.numpy_helper.from_array(filled)),
        ]
        return make_model(state + recurrent("GRU", "a", extra=["", "h"]))

    assert_outputs_match(model(0), from_onnx(model(0)))
    with pytest.raises(ValueError, match=r"initial_h.*ignore_initial_state=True"):
        from_onnx(model(0.5))
    assert_equal(from_onnx(model(0.5), ignore_initial_state=True)[1], from_onnx(model(0))[1])


@pytest.mark.parametrize("value", [0, 1])
def test_a_stored_state_of_integers_is_told_from_axes_and_sizes(value):
    state = [
        constant("stored", np.full((1, 2 * BATCH, WIDTH), value)),
        constant("axes", [-3]),
        constant("sizes", [BATCH, BATCH]),
        make_node("Squeeze", ["stored", "axes"], ["rows"]),
        make_node("Split", ["rows", "sizes"], ["first", "second"]),
        make_node("Unsqueeze", ["first", "axes"], ["whole"]),
        make_node("Cast", ["whole"], ["h"], to=onnx.TensorProto.FLOAT),
    ]
    model = make_model(state + recurrent("GRU", "a", extra=["", "h"]))
    if value:
        with pytest.raises(ValueError, match="initial_h that is stored"):
            from_onnx(model)
    else:
        assert_outputs_match(model, from_onnx(model))


def test_nodes_in_a_branch_see_the_outer_weights():
    (*first_weights, first), (*second_weights, second) = recurrent("GRU", "a"), recurrent("GRU", "b")
    choice = make_node("If", ["flag"], ["Y"], then_branch=body([first]), else_branch=body([second]))
    model = make_model(
        [*first_weights, *second_weights, choice], {"X": XS.swapaxes(0, 1), "flag": np.array(True)}
    )
    assert_outputs_match(model, from_onnx(model, "a"), flag=np.array(True))
    assert_outputs_match(model, from_onnx(model, "b"), flag=np.array(False))


@pytest.mark.parametrize("opset", [17, 16])
def test_a_node_in_a_function_is_found(opset):
    opsets = [helper.make_opsetid("", opset)]
    function = helper.make_function("own", "Encoder", ["X"], ["a.Y"], recurrent("LSTM", "a"), opsets)
    model = make_model([make_node("Encoder", ["X"], ["Y"], domain="own")], functions=[function])
    assert_outputs_match(model, from_onnx(model))


def step(old, new):
    return [
        make_node("MatMul", [old, "matrix"], [f"{new}.product"]),
        make_node("Tanh", [f"{new}.product"], [new]),
    ]


def loop(nodes):
    return make_node("Loop", ["", "", "top"], ["out"], body=body(nodes, ["i", "go", "old"], ["go", "new"]))


def scan(nodes):
    return make_node(
        "Scan", ["top", "top"], ["out"], body=body(nodes, ["old", "x"], ["new"]), num_scan_inputs=1
    )


def in_a_branch(node):
    return make_node("If", ["flag"], ["chosen"], then_branch=body([node]), else_branch=body([node]))


def with_a_head(head, with_node=True):
    lower = recurrent("GRU", "a") if with_node else [make_node("Identity", ["X"], ["a.Y"])]
    stored = [constant("matrix", normal(0, WIDTH, WIDTH)), constant("flag", True)]
    nodes = [*lower, *stored, make_node("Identity", ["a.Y"], ["top"]), *head]
    return make_model(nodes, producer_name="tf2onnx")


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ([make_node("AttnLSTM", ["top"], ["out"], domain="com.microsoft")], "AttnLSTM node 'out'"),
        ([make_node("GRU", ["top"], ["out"], domain="own")], r"own\.GRU node"),
        ([make_node("ATen", ["top"], ["out"], operator="gru")], "ATen node"),
        ([in_a_branch(make_node("Cell", ["top"], ["out"], domain="own"))], r"own\.Cell node"),
        ([loop(step("old", "new"))], "Loop node"),
        ([scan(step("old", "new"))], "Scan node"),
        (step("top", "first") + step("first", "second"), "'matrix' are the steps of an unrolled"),
    ],
)
def test_a_layer_that_cannot_be_read_is_named_and_never_left_out(head, message):
    with pytest.raises(ValueError, match=rf"{message}.*\[\['a'\]\]"):
        from_onnx(with_a_head(head))
    assert from_onnx(with_a_head(head), "a")[0] == rnnkit.GRU(WIDTH, reset_after=False)
    with pytest.raises(ValueError, match=f"no LSTM, GRU or RNN node.*{message}") as raised:
        from_onnx(with_a_head(head, with_node=False))
    assert "torch" not in str(raised.value).lower()


@pytest.mark.parametrize(
    "head",
    [
        pytest.param([make_node("Gelu", ["top"], ["out"], domain="com.microsoft")], id="a known operator"),
        pytest.param(step("top", "first") + step("top", "second"), id="one matrix on two branches"),
        pytest.param([scan([*step("x", "y"), make_node("Add", ["old", "y"], ["new"])])], id="a running sum"),
    ],
)
def test_a_head_that_is_not_recurrent_is_left_out(head):
    assert from_onnx(with_a_head(head))[0] == rnnkit.GRU(WIDTH, reset_after=False)


@pytest.mark.parametrize(
    ("last", "width", "extra", "is_cell"),
    [
        pytest.param("Identity", WIDTH, [], True, id="a cell"),
        pytest.param("MatMul", WIDTH, [], False, id="a further layer"),
        pytest.param("Identity", 1, [], False, id="another width"),
        pytest.param("Identity", WIDTH, ["", "old"], False, id="a skip connection"),
    ],
)
def test_one_step_of_a_cell_is_told_from_a_head_with_a_second_input(last, width, extra, is_cell):
    nodes = [
        *recurrent("GRU", "a", extra=extra),
        *(constant(name, normal(0, WIDTH, width)) for name in ("matrix", "head")),
        *(make_node("MatMul", [name, "matrix"], [f"{name}.product"]) for name in ("old", "a.h")),
        make_node("Add", ["old.product", "a.h.product"], ["sum"]),
        make_node("Tanh", ["sum"], ["activated"]),
        make_node(last, ["activated", "head"][: 1 + (last == "MatMul")], ["new"]),
    ]
    model = make_model(nodes, {"X": XS.swapaxes(0, 1), "old": normal(0, 1, BATCH, WIDTH)})
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("new", 1, (1, BATCH, width)))
    if is_cell:
        with pytest.raises(ValueError, match=r"'new' may be the next value of the input 'old'.*\[\['a'\]\]"):
            from_onnx(model)
    assert from_onnx(model, "a" if is_cell else None)[0] == rnnkit.GRU(WIDTH, reset_after=False)


def two_layers(link, extra=(), outputs=None, **upper):
    lower = recurrent("GRU", "a", direction="bidirectional")
    upper = recurrent(
        "GRU", "b", "joined", extra, **{"width": 2 * WIDTH, "direction": "bidirectional"} | upper
    )
    return make_model([*lower, *link, *upper], outputs=outputs)


def joining(perm=(0, 2, 1, 3), shape=(STEPS, BATCH, -1), last="Identity"):
    return [
        make_node("Transpose", ["a.Y"], ["moved"], perm=perm),
        constant("shape", shape),
        make_node("Reshape", ["moved", "shape"], ["flat"]),
        make_node(last, ["flat"], ["joined"]),
    ]


def test_a_stack_is_one_layer_and_its_nodes_can_be_picked():
    model = two_layers(joining(), bias=False)
    rnn, params = from_onnx(model)
    assert rnn == rnnkit.GRU(WIDTH, num_layers=2, bidirectional=True, reset_after=False)
    assert_outputs_match(model, (rnn, params))
    assert_equal(from_onnx(model, ["a", "b"])[1], params)
    assert_equal(from_onnx(model, "a")[1]["layer_0"], params["layer_0"])
    assert from_onnx(model, 1)[0] == rnnkit.GRU(WIDTH, bidirectional=True, reset_after=False, use_bias=False)
    with pytest.raises(ValueError, match="not one stack"):
        from_onnx(model, ["b", "a"])
    with pytest.raises(ValueError, match=r"node='c' matches 0.*'a', 'b'"):
        from_onnx(model, "c")
    for wrong in (1.0, True, []):
        with pytest.raises(TypeError, match="node must be"):
            from_onnx(model, wrong)


def test_nodes_are_picked_by_themselves_and_by_numpy_integers():
    model = two_layers(joining())
    nodes = [node for node in model.graph.node if node.op_type == "GRU"]
    assert_equal(from_onnx(model, nodes)[1], from_onnx(model)[1])
    for given in (nodes[1], np.int64(1)):
        assert_equal(from_onnx(model, given)[1], from_onnx(model, "b")[1])
    with pytest.raises(ValueError, match=r"node='Constant' matches 0.*'a', 'b'"):
        from_onnx(model, model.graph.node[0])


def test_layers_whose_lengths_are_computed_from_their_shapes_are_one_stack():
    def lengths(x):
        return [
            make_node("Shape", [x], [f"{x}.steps"], end=1),
            make_node("Shape", [x], [f"{x}.batch"], start=1, end=2),
            make_node("Expand", [f"{x}.steps", f"{x}.batch"], [f"{x}.wide"]),
            make_node("Cast", [f"{x}.wide"], [f"{x}.lengths"], to=onnx.TensorProto.INT32),
        ]

    lower = recurrent("GRU", "a", extra=["X.lengths"])
    upper = recurrent("GRU", "b", "joined", ["joined.lengths"], width=WIDTH)
    model = make_model([*lengths("X"), *lower, *joining(), *lengths("joined"), *upper])
    assert_outputs_match(model, from_onnx(model))


def test_a_batch_major_stack_is_one_layer():
    link = [constant("axes", [2]), make_node("Squeeze", ["a.Y", "axes"], ["joined"])]
    nodes = [*recurrent("RNN", "a", layout=1), *link, *recurrent("RNN", "b", "joined", width=WIDTH, layout=1)]
    assert from_onnx(make_model(nodes, {"X": XS}))[0] == rnnkit.Elman(WIDTH, num_layers=2)
    nodes[-1] = recurrent("RNN", "b", "joined", width=WIDTH)[-1]
    with pytest.raises(ValueError, match="not one stack"):
        from_onnx(make_model(nodes, {"X": XS}))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: two_layers(joining(last="Relu")), id="an activation between"),
        pytest.param(lambda: two_layers(joining(perm=(0, 1, 2, 3))), id="rows mixed with directions"),
        pytest.param(lambda: two_layers(joining(perm=(0, 2, 3, 1))), id="directions interleaved"),
        pytest.param(
            lambda: two_layers(joining((2, 0, 1, 3), (BATCH, STEPS, -1))), id="time swapped with rows"
        ),
        pytest.param(lambda: two_layers(joining(), ["", "a.h"]), id="state handed up"),
        pytest.param(lambda: two_layers([*joining(), constant("n", LENGTHS)], ["n"]), id="other lengths"),
        pytest.param(lambda: two_layers(joining(), outputs=["b.Y", "flat"]), id="lower outputs used"),
        pytest.param(lambda: make_model(recurrent("GRU", "a") + recurrent("GRU", "b")), id="side by side"),
    ],
)
def test_nodes_that_are_no_stack_are_listed(make):
    with pytest.raises(ValueError, match=r"not one stack.*\[\['a'\], \['b'\]\]"):
        from_onnx(make())


def summing(name, outputs, axis=1):
    return [
        constant(f"{name}.axes", [axis]),
        make_node("ReduceSum", [outputs, f"{name}.axes"], [name], keepdims=0),
    ]


def test_a_stack_that_sums_its_directions_must_do_so_at_every_layer():
    model = two_layers(summing("joined", "a.Y"), width=WIDTH, outputs=["top"])
    model.graph.node.extend(summing("top", "b.Y"))
    ys = serve(model).run(None, {"X": XS.swapaxes(0, 1)})[0]
    assert_close(run(*from_onnx(model), lengths=None)[1], ys.swapaxes(0, 1))
    assert from_onnx(model, "b")[0].merge == "concat"
    model = two_layers(summing("joined", "a.Y"), width=WIDTH, outputs=["top"])
    model.graph.node.extend(summing("top", "b.Y", axis=0))
    with pytest.raises(ValueError, match=r"same merge.*'a' has sum.*'b' has concat"):
        from_onnx(model)


def test_the_layers_of_a_stack_may_differ_in_all_but_their_directions():
    model = two_layers(joining(), linear_before_reset=1, clip=0.5)
    assert_outputs_match(model, from_onnx(model))
    with pytest.raises(ValueError, match="same number of directions"):
        from_onnx(two_layers(joining(), direction="forward"))


def test_files_bytes_and_external_data(tmp_path):
    rnn, path = rnnkit.LSTM(32), tmp_path / "model.onnx"
    params = random_params(rnn, IN)
    model = to_onnx(rnn, params)
    assert_equal(from_onnx(model.SerializeToString())[1], params)
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    for given in (path, str(path)):
        assert_equal(from_onnx(given)[1], params)
    with pytest.raises(ValueError, match="Pass the model's path"):
        from_onnx(onnx.load(path, load_external_data=False))
    (tmp_path / "weights").unlink()
    with pytest.raises(ValueError, match=r"cannot read.*weights"):
        from_onnx(path)


def test_constants_in_external_data_are_read(tmp_path):
    model, path = two_layers(joining()), tmp_path / "model.onnx"
    expected = from_onnx(model)[1]
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert_equal(from_onnx(path)[1], expected)


@pytest.mark.parametrize("external", [True, False])
def test_a_large_embedding_is_neither_read_nor_serialised(tmp_path, external):
    rows = 190_000_000 if external else 2_000_000
    table = onnx.TensorProto(name="table", data_type=onnx.TensorProto.FLOAT, dims=[rows, IN])
    if external:
        with (tmp_path / "table").open("wb") as file:
            file.truncate(4 * rows * IN)  # This is 2.3 GB, of which a sparse file stores nothing.
        table.data_location = onnx.TensorProto.EXTERNAL
        table.external_data.add(key="location", value="table")
    else:
        table.raw_data = bytes(4 * rows * IN)
    link = [
        make_node("Shape", ["X"], ["sizes"], end=2),
        constant("rest", [-1]),
        make_node("Concat", ["sizes", "rest"], ["shape"], axis=0),
        make_node("Reshape", ["a.Y", "shape"], ["joined"]),
    ]
    nodes = [make_node("Gather", ["table", "tokens"], ["X"]), *recurrent("LSTM", "a"), *link]
    tokens = np.zeros((STEPS, BATCH), np.int64)
    model = make_model(nodes + recurrent("LSTM", "b", "joined", width=WIDTH), {"tokens": tokens})
    model.graph.initializer.append(table)
    if external:
        onnx.save(model, tmp_path / "model.onnx")
    from_onnx(two_layers(joining()))  # This imports the modules, which would count towards the peak.
    tracemalloc.start()
    try:
        rnn, _ = from_onnx(tmp_path / "model.onnx" if external else model)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rnn == rnnkit.LSTM(WIDTH, num_layers=2)
    assert peak < 10e6


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("content", [b'{"class_name": "Sequential"}', b"{}", b"\x89HDF\r\n\x1a\n"])
@pytest.mark.parametrize("extension", [".onnx", ".json", ".pbtxt", ".onnxtxt"])
def test_a_file_of_another_kind_is_called_that(tmp_path, extension, content):
    (path := tmp_path / f"model{extension}").write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot read .*model{extension} as an ONNX model"):
        from_onnx(path)


def test_things_that_hold_no_node_are_refused():
    with pytest.raises(ValueError, match=r"no LSTM, GRU or RNN node.*'Relu'"):
        from_onnx(make_model([make_node("Relu", ["X"], ["Y"])]))
    with pytest.raises(ValueError, match="no LSTM, GRU or RNN node"):
        from_onnx(b"")
    with pytest.raises(TypeError, match="ModelProto"):
        from_onnx({})
