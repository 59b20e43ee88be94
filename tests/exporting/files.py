"""Helpers that export a module at one size, and run the exported file at other sizes."""

import copy
import io
import os
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import fastmc
from tests.nn.comparing import assert_close

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # on by default, and read at import

import onnxruntime


class Sizes(NamedTuple):
    batch: int
    long: int
    short: int


# With equal lengths or sizes of 1 in the example input, code may take shortcuts that are wrong at other sizes.
EQUAL, ONES = Sizes(3, 4, 4), Sizes(1, 1, 1)
OTHERS = Sizes(4, 7, 3), Sizes(3, 2, 6), Sizes(1, 5, 2), Sizes(2, 1, 1)


def holes(batch, length):
    """A mask of any pattern. The first sample keeps its last step, and the second keeps nothing."""
    mask = torch.rand(batch, length) < 0.6
    mask[0, -1], mask[1:2] = True, False
    return mask


def lengths_up_to(batch, length):
    """The first sample is full, and the second is empty."""
    lengths = torch.randint(1, length + 1, (batch,))
    lengths[0], lengths[1:2] = length, 0
    return lengths


def dynamic_axes(module):
    """For each input, the axes that change with the sizes."""
    pairs = zip(module.inputs(2, 3, 4), module.inputs(5, 9, 7), strict=True)
    return [[axis for axis in range(x.dim()) if x.shape[axis] != y.shape[axis]] for x, y in pairs]


def dynamic_shapes(module):
    return tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic_axes(module))


def onnx_file(module, example, dynamo=True, **options):
    inputs = module.inputs(*example)
    names = [f"input{index}" for index in range(len(inputs))]
    if dynamo:
        shapes = dynamic_shapes(module)
        program = torch.onnx.export(module, inputs, input_names=names, dynamic_shapes=shapes, verbose=False, **options)
        return program.model_proto.SerializeToString()
    file, axes = io.BytesIO(), dict(zip(names, dynamic_axes(module), strict=True))
    torch.onnx.export(module, inputs, file, input_names=names, dynamic_axes=axes, dynamo=False, **options)
    return file.getvalue()


def in_onnx_runtime(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])

    def run(*inputs):
        feed = {port.name: inputs[int(port.name.removeprefix("input"))].numpy() for port in session.get_inputs()}
        return [torch.from_numpy(y) for y in session.run(None, feed)]

    return run


def traced(module, example):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, module.inputs(*example), strict=False), file)
    file.seek(0)
    loaded = torch.jit.load(file)
    assert "fastmc::" not in str(loaded.inlined_graph)
    return loaded


def exported_program(module, example):
    return torch.export.export(module, module.inputs(*example), dynamic_shapes=dynamic_shapes(module)).module()


# Each exports a module, and returns a function that runs the exported form.
EXPORTERS = {
    "onnx": lambda module, example: in_onnx_runtime(onnx_file(module, example)),
    "onnx-by-tracing": lambda module, example: in_onnx_runtime(onnx_file(module, example, dynamo=False)),
    "trace": traced,
    "program": exported_program,
}


def assert_same_at_other_sizes(exported, module, others=OTHERS):
    """`module` returns a dict, so that a failure names the result that differs."""
    for sizes in others:
        inputs = module.inputs(*sizes)
        with torch.no_grad():
            expected, got = module(*inputs), tree_leaves(exported(*inputs))
        assert_close({sizes: dict(zip(expected, got, strict=True))}, {sizes: expected})


def assert_exports(case, exporter, example, others=OTHERS):
    module = case().eval()
    assert_same_at_other_sizes(EXPORTERS[exporter](module, example), module, others)


def assert_exports_after_patch(case, exporter, example, **options):
    stock = case().eval()
    model = copy.deepcopy(stock)
    report = fastmc.patch(model, **options)
    assert report.swapped, report
    assert not report.left, report
    assert_same_at_other_sizes(EXPORTERS[exporter](model, example), stock)
