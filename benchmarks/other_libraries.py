"""Sets up a workload in Flax, Keras, PyTorch or xlstm, in the way that each runs fastest."""

import functools
import importlib.util
import warnings
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from benchmarks.peak import CORES
from benchmarks.timing import Run
from benchmarks.workloads import Compiled, Form, Shape, check, compile_work, random_like, random_weights

FLAX_CELLS: dict[str, Any] = {"LSTM": nn.OptimizedLSTMCell, "GRU": nn.GRUCell}
DENSE = Form()


def with_flax(
    cell: str,
    shape: Shape,
    train: bool,
    unroll: int,
    dtype: str = "float32",
    form: Form = DENSE,
    time_major: bool = False,
) -> Compiled:
    class Stack(nn.Module):
        @nn.compact
        def __call__(self, xs: Any, lengths: Any) -> Array:
            for _ in range(form.layers):
                cells = [FLAX_CELLS[cell](shape.width, dtype=dtype) for _ in range(form.directions)]
                rnns: Any = [nn.RNN(one, unroll=unroll) for one in cells]
                layer = nn.Bidirectional(*rnns[:2]) if form.bidirectional else rnns[0]
                xs = layer(xs, seq_lengths=lengths, time_major=time_major)
            return xs

    module, xs = Stack(), shape.data(time_major)
    return compile_work(module.apply, random_weights(module, xs, form.lengths), xs, train, form.lengths)


def with_keras(cell: str, shape: Shape, train: bool, form: Form) -> Compiled:
    import keras

    # Its layers obey a mask, but warn that they do not hand it on. Here each layer is given the mask.
    warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask")
    # Keras's initialisers compile for each shape, which takes longer than the race. Its weights go unused.
    options = {"return_sequences": True, "kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
    layers = [getattr(keras.layers, cell)(shape.width, **options) for _ in range(form.layers)]
    layers = [keras.layers.Bidirectional(layer) if form.bidirectional else layer for layer in layers]
    for index, layer in enumerate(layers):
        layer.build((shape.batch, shape.steps, form.directions * shape.width if index else shape.inputs))

    def outputs(weights: list[list[Array]], xs: Array, mask: Array | None) -> Array:
        for layer, trainable in zip(layers, weights, strict=True):
            others = [variable.value for variable in layer.non_trainable_variables]
            xs, _ = layer.stateless_call(trainable, others, xs, mask=mask)
        return xs

    weights = random_like([[variable.value for variable in layer.trainable_variables] for layer in layers])
    mask = None if form.lengths is None else np.arange(shape.steps) < form.lengths[:, None]
    return compile_work(outputs, weights, shape.data(), train, mask)


def with_torch(cell: str, shape: Shape, train: bool, dtype: str = "float32", form: Form = DENSE) -> list[Run]:
    """The input is time-major or already packed. The list is empty if PyTorch cannot run on JAX's device."""
    if not importlib.util.find_spec("torch"):
        return []
    import torch

    on_gpu = jax.default_backend() == "gpu"
    if jax.default_backend() != "cpu" and not (on_gpu and torch.cuda.is_available()):
        return []
    where: dict[str, Any] = {"device": "cuda" if on_gpu else "cpu", "dtype": getattr(torch, dtype)}
    options = {"num_layers": form.layers, "bidirectional": form.bidirectional, **where}
    module = getattr(torch.nn, cell)(shape.inputs, shape.width, **options).train(train)
    xs: Any = torch.tensor(np.array(shape.data(time_major=True)), **where)
    if form.lengths is not None:
        xs = torch.nn.utils.rnn.pack_padded_sequence(xs, form.lengths.tolist(), enforce_sorted=False)

    def unpacked(sequences: Any) -> Any:
        return sequences if form.lengths is None else sequences.data

    arguments = [unpacked(xs).requires_grad_(train), *module.parameters()]

    def run() -> object:
        with torch.inference_mode(not train):
            result = unpacked(module(xs)[0])
            if train:
                result = torch.autograd.grad(result.float().square().sum(), arguments)
        if on_gpu:
            torch.cuda.synchronize()
        return result

    return [run] if on_gpu else _on_torch_threads(run)


def with_xlstm(weights: dict[str, Array], xs: Array, heads: int, input_gradient: Array) -> list[Run]:
    """Trains the package's sLSTM cell behind a dense projection, with an `SLSTM`'s weights, on a CPU."""
    import torch
    from xlstm.blocks.slstm.cell import sLSTMCell, sLSTMCellConfig

    kernel, blocks, bias = (
        torch.tensor(np.array(weights[name])) for name in ("kernel", "recurrent_kernel", "bias")
    )
    size = len(blocks)
    layouts = {"input_shape": "SBGNH", "output_shape": "SBH"}
    cell = sLSTMCell(sLSTMCellConfig(heads * size, heads, backend="vanilla", dtype="float32", **layouts))
    by_head = blocks.reshape(size, 4, heads, size).permute(2, 1, 3, 0).reshape(heads, 4 * size, size)
    cell.load_state_dict({"_recurrent_kernel_": by_head, "_bias_": bias})
    inputs = torch.tensor(np.asarray(xs).swapaxes(0, 1).copy())
    arguments = [inputs.requires_grad_(), kernel.requires_grad_(), *cell.parameters()]

    def run() -> Any:
        return torch.autograd.grad(cell(inputs @ kernel)[0].square().sum(), arguments)

    check("xlstm", run()[0].swapaxes(0, 1), input_gradient)
    return _on_torch_threads(run)


def _on_torch_threads(run: Run) -> list[Run]:
    """Two ways to run, on all cores and on one, since a narrow layer is often faster on one."""
    import torch

    def way(threads: int) -> object:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return run()

    return [functools.partial(way, threads) for threads in {CORES, 1}]
