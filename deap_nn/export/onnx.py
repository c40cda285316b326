"""Export to ONNX, in double precision.

onnxruntime lacks double-precision kernels for some operators and fuses others in single precision,
so the exported graph is composed of elementary operators.
"""

# onnx is optional, so the annotations that name its types must remain strings.
from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from deap_nn.control import Policy
from deap_nn.export.export_source import (
    ExportSource,
    has_scalar_output,
    import_optional,
    list_input_names,
    list_output_names,
    resolve_export_source,
)
from deap_nn.export.graph import (
    Node,
    count_boolean_arguments,
    downcast_losslessly,
    sort_topologically,
)
from deap_nn.export.lowering import lower_to_graph
from deap_nn.model import Model
from deap_nn.support.json_envelope import write_export
from deap_nn.support.paths import FilePath

if TYPE_CHECKING:
    from onnx import ModelProto

# Runtimes have supported these versions since 2022.
_OPSET_VERSION = 17
_IR_VERSION = 8
# A "distances" node allocates rows * centers * columns values, so rows are processed in blocks of
# about _BLOCK_ELEMENT_COUNT such values.
_BLOCK_ELEMENT_COUNT = 2**20
# An operation that is neither listed here nor composed by `_GraphBuilder` maps to the ONNX operator
# with its capitalized name.
_OPERATOR_NAMES = {
    "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "power": "Pow",
    "minimum": "Min", "maximum": "Max", "absolute": "Abs", "less_equal": "LessOrEqual",
    "logical_and": "And", "logical_or": "Or", "logical_not": "Not", "isnan": "IsNaN",
}  # fmt: skip
# erf(x) is 1 in double precision for x > _ERF_MAX_ARGUMENT. Up to that argument, its series
# converges within _ERF_TERM_COUNT terms.
_ERF_MAX_ARGUMENT = 6.0
_ERF_TERM_COUNT = 100


@np.errstate(all="ignore")
def to_onnx(
    model: Any, path: FilePath | None = None, *, names: Iterable[str] | None = None
) -> ModelProto:
    """Return `model` as a double-precision ONNX model. Requires the `onnx` package.

    The only input, `X`, is the (rows, columns) matrix of `model.encoder_.read(X)`: unscaled numbers
    with NaN for missing values, and 0 or 1 for each category. The outputs are `predictions`, in the
    shape that `predict` returns; for a classifier, `probabilities` and `labels`; and for a policy,
    `actions` and, if it has one, `memory`. A row that contains infinity, or a NaN that the model
    cannot impute, yields NaN.

    Parameters
    ----------
    model : fitted estimator, Network, RadialNetwork, Formula or Policy
    path : path, optional
        The file to write. An existing file is replaced, unless it is a checkpoint.
    names : list of str, optional
        Column names for the metadata, which lists "inputs" and "outputs" as JSON.
    """
    builder, source = _GraphBuilder("v"), resolve_export_source(model)
    input_names = list_input_names(source, names)
    output = lower_to_graph(source, len(input_names))
    center_sizes = [
        node.data[0].size for node in sort_topologically(output) if node.operation == "distances"
    ]
    if center_sizes:
        max_row_count = 1 + _BLOCK_ELEMENT_COUNT // max(center_sizes)
        result = _add_block_scan(builder, output, len(input_names), max_row_count)
    else:
        result = builder.add_graph(output, "X")
    outputs = _add_outputs(builder, source, result, output.width)
    helper = builder.onnx.helper
    proto = helper.make_model(
        builder.build("deap_nn", [builder.describe_tensor("X", [len(input_names)])], outputs),
        opset_imports=[helper.make_opsetid("", _OPSET_VERSION)],
        ir_version=_IR_VERSION,
        producer_name="deap_nn",
    )
    metadata = {"inputs": json.dumps(input_names), "outputs": json.dumps(list_output_names(source))}
    helper.set_model_props(proto, metadata)
    if path is not None:
        write_export(path, proto.SerializeToString())
    return proto


def _add_block_scan(builder: _GraphBuilder, output: Node, n_inputs: int, max_row_count: int) -> str:
    """Add a Scan that evaluates `output` on equal blocks of at most `max_row_count` rows of X."""
    body_builder = _GraphBuilder("b")
    block_result = body_builder.add_graph(output, "block")
    describe_block = partial(body_builder.describe_tensor, row_dimension="block_rows")
    body = body_builder.build(
        "block",
        [describe_block("block", [n_inputs])],
        [describe_block(block_result, [output.width])],
    )
    add = builder.add
    row_count = add("Shape", "X", end=1)
    nonzero_count = add("Max", row_count, [1])
    block_count = add("Div", add("Add", nonzero_count, [max_row_count - 1]), [max_row_count])
    block_size = add("Div", add("Add", nonzero_count, add("Sub", block_count, [1])), block_count)
    padding_count = add("Sub", add("Mul", block_count, block_size), row_count)
    padding = add("ConstantOfShape", add("Concat", padding_count, [n_inputs], axis=0))
    padded = add("Concat", "X", builder.cast(padding, "DOUBLE"), axis=0)
    blocks = add("Reshape", padded, add("Concat", block_count, block_size, [n_inputs], axis=0))
    results = add("Scan", blocks, body=body, num_scan_inputs=1)
    return add("Slice", add("Reshape", results, [-1, output.width]), [0], row_count, [0])


def _add_outputs(
    builder: _GraphBuilder, source: ExportSource, result: str, width: int
) -> list[Any]:
    """Derive the named outputs from the (rows, `width`) tensor `result`, and describe them."""

    def add_output(name: str, columns: Any) -> Any:
        builder.add("Gather", result, columns, axis=1, name=name)
        return builder.describe_tensor(name, list(np.shape(columns)))

    if isinstance(source, Policy):
        n_actions, is_discrete = source.low.size, source.action_kind == "discrete"
        actions = add_output("actions", 0 if is_discrete else np.arange(n_actions))
        if not source.n_memory:
            return [actions]
        return [actions, add_output("memory", np.arange(n_actions, width))]
    if not isinstance(source, Model) or source.classes is None:
        return [add_output("predictions", 0 if has_scalar_output(source) else np.arange(width))]
    probabilities = add_output("probabilities", np.arange(width))
    if not source.loss.exclusive:
        is_positive = builder.add("Greater", result, 0.5)
        builder.add("Where", is_positive, np.int64(1), np.int64(0), name="labels")
        return [probabilities, builder.describe_tensor("labels", [width], np.int64)]
    labels = np.array(source.classes.tolist())
    labels = labels if labels.dtype.kind in "bif" else source.classes.astype(str).astype(object)
    builder.add("Gather", labels, builder.add("ArgMax", result, axis=1, keepdims=0), name="labels")
    return [probabilities, builder.describe_tensor("labels", [], labels.dtype)]


class _GraphBuilder:
    """Collects the nodes and initializers of one ONNX graph. Tensor names start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.onnx = import_optional("onnx")
        self._prefix = prefix
        self._nodes: list[Any] = []
        self._initializers: list[Any] = []

    def build(self, name: str, inputs: list[Any], outputs: list[Any]) -> Any:
        return self.onnx.helper.make_graph(self._nodes, name, inputs, outputs, self._initializers)

    def describe_tensor(
        self, name: str, row_shape: list[int], dtype: Any = np.float64, row_dimension: str = "rows"
    ) -> Any:
        tensor_type = self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        shape = [row_dimension, *row_shape]
        return self.onnx.helper.make_tensor_value_info(name, tensor_type, shape)

    def add(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Add a node whose `inputs` are tensor names or constants. Return its output's name."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        name = name or f"{self._prefix}{len(self._nodes)}"
        self._nodes.append(self.onnx.helper.make_node(operator, names, [name], **attributes))
        return name

    def add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        stored = (
            downcast_losslessly(array) if array.dtype == np.float64 and array.ndim == 2 else array
        )
        name = f"{self._prefix}_array{len(self._initializers)}"
        self._initializers.append(self.onnx.numpy_helper.from_array(stored, name))
        return name if stored is array else self.cast(name, "DOUBLE")

    def cast(self, x: str, type_name: str) -> str:
        return self.add("Cast", x, to=getattr(self.onnx.TensorProto, type_name))

    def add_graph(self, output: Node, input_name: str) -> str:
        """Add the nodes that compute `output` from `input_name`. Return the result's name."""
        handlers: dict[str, Callable[..., str]] = {
            "input": lambda: input_name,
            "constant": lambda row: self.add_constant(row if len(row) > 1 else row[0]),
            "take": partial(self.add, "Gather", axis=1),
            "concatenate": partial(self.add, "Concat", axis=1),
            "sum": lambda x: self.add("ReduceSum", x, [1]),
            "max": lambda x: self.add("ReduceMax", x, axes=[1]),
            "argmax": lambda x: self.cast(self.add("ArgMax", x, axis=1), "DOUBLE"),
            "affine": partial(self.add, "Gemm", transB=1),
            "distances": self._add_distances,
            "interpolate": self._add_interpolation,
            "look_up": self._add_lookup,
            "sinh": self._add_sinh,
            "arcsinh": self._add_arcsinh,
            "arctan": self._add_arctan,
            "erf": self._add_erf,
            "call": _reject_custom_function,
        }
        names: dict[Node, str] = {}
        for node in sort_topologically(output):
            operation, inputs = node.operation, [names[argument] for argument in node.arguments]
            for index in range(count_boolean_arguments(operation, len(inputs))):
                if node.arguments[index].operation == "constant":
                    inputs[index] = self.cast(inputs[index], "BOOL")
            default = partial(self.add, _OPERATOR_NAMES.get(operation, operation.capitalize()))
            names[node] = handlers.get(operation, default)(*inputs, *node.data)
        return names[output]

    def _add_distances(self, x: str, centers: np.ndarray, power: int) -> str:
        # Expanding (x - center) ** 2 would be faster, but loses half the digits near a center.
        differences = self.add("Sub", self.add("Unsqueeze", x, [2]), centers.T)
        if power == 1:
            terms = self.add("Abs", differences)
        else:
            terms = self.add("Mul", differences, differences)
        return self.add("ReduceSum", terms, [1], keepdims=0)

    def _add_binary_search(self, x: str, keys: np.ndarray) -> tuple[str, int]:
        """Search row `j` of `keys` for the values in column `j` of `x`.

        Returns indices into the padded and flattened `keys`, and the padded row size. The offset of
        an index within its row is the number of keys below the value.
        """
        add, row_size = self.add, 2 ** keys.shape[1].bit_length()
        flat_keys = self.add_constant(_pad_and_flatten(keys, row_size, constant_values=np.inf))
        indices: Any = np.arange(len(keys), dtype=np.int64) * row_size
        for step in row_size >> np.arange(1, row_size.bit_length(), dtype=np.int64):
            is_below = add("Less", add("Gather", flat_keys, add("Add", indices, step - 1)), x)
            indices = add("Where", is_below, add("Add", indices, step), indices)
        return indices, row_size

    def _add_interpolation(self, x: str, knots: np.ndarray, heights: np.ndarray) -> str:
        indices, row_size = self._add_binary_search(x, knots)

        def gather_segments(table: np.ndarray) -> str:
            return self.add("Gather", _pad_and_flatten(table, row_size), indices)

        # Repeating the end knots makes the constant extrapolation beyond them a regular segment.
        knots, heights = (np.pad(table, [(0, 0), (1, 1)], "edge") for table in (knots, heights))
        lengths = np.diff(knots)
        offset = self.add("Sub", x, gather_segments(knots[:, :-1]))
        fraction = self.add("Div", offset, gather_segments(np.where(lengths > 0, lengths, 1.0)))
        increment = self.add("Mul", fraction, gather_segments(np.diff(heights)))
        return self.add("Add", gather_segments(heights[:, :-1]), increment)

    def _add_lookup(self, x: str, keys: np.ndarray, values: np.ndarray, tolerance: float) -> str:
        indices, _ = self._add_binary_search(self.add("Sub", x, tolerance), keys[None])
        indices = self.add("Min", indices, np.int64(len(keys) - 1))
        distance = self.add("Abs", self.add("Sub", self.add("Gather", keys, indices), x))
        rows = self.add("Gather", values, self.add("Squeeze", indices, [1]))
        return self.add("Where", self.add("LessOrEqual", distance, tolerance), rows, 0.0)

    def _add_sinh(self, x: str) -> str:
        twice_cosh = self.add("Add", self.add("Exp", x), self.add("Exp", self.add("Neg", x)))
        return self.add("Mul", self.add("Tanh", x), self.add("Mul", twice_cosh, 0.5))

    def _add_arcsinh(self, x: str) -> str:
        root = self.add("Sqrt", self.add("Add", self.add("Mul", x, x), 1.0))
        magnitude = self.add("Log", self.add("Add", self.add("Abs", x), root))
        return self.add("Mul", self.add("Sign", x), magnitude)

    def _add_arctan(self, x: str) -> str:
        # Refine the single-precision angle. Its error is so small that it equals the error's
        # tangent, which the tangent subtraction formula gives, to double precision.
        x = self.add("Min", self.add("Max", x, -1e30), 1e30)
        angle = self.cast(self.add("Atan", self.cast(x, "FLOAT")), "DOUBLE")
        sine, cosine = self.add("Sin", angle), self.add("Cos", angle)
        numerator = self.add("Sub", self.add("Mul", x, cosine), sine)
        denominator = self.add("Add", self.add("Mul", x, sine), cosine)
        return self.add("Add", angle, self.add("Div", numerator, denominator))

    def _add_erf(self, x: str) -> str:
        # Series 7.1.6 of Abramowitz and Stegun has only positive terms, so nothing cancels.
        add = self.add
        x = add("Min", add("Max", x, -_ERF_MAX_ARGUMENT), _ERF_MAX_ARGUMENT)
        square = add("Mul", x, x)
        series: Any = 1.0
        for n in range(_ERF_TERM_COUNT, 0, -1):
            series = add("Add", add("Div", add("Mul", series, square), n + 0.5), 1.0)
        gaussian = add("Mul", add("Exp", add("Neg", square)), 2 / math.sqrt(math.pi))
        return add("Mul", add("Mul", x, series), gaussian)


def _pad_and_flatten(table: np.ndarray, row_size: int, **options: Any) -> np.ndarray:
    return np.pad(table, [(0, 0), (0, row_size - table.shape[1])], **options).ravel()


def _reject_custom_function(*arguments: Any) -> str:
    raise ValueError(
        f"model calls the custom {arguments[-1]}, which cannot be translated to ONNX. Write it "
        "with arithmetic, np.where and common NumPy functions, without in-place operations."
    )
