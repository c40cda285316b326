"""Export to one Python module that depends only on NumPy."""

import base64
from collections.abc import Iterable
from typing import Any

import numpy as np

from deap_nn.control import Policy, observations
from deap_nn.ensemble import Formula
from deap_nn.export import standalone
from deap_nn.export.export_source import (
    ExportSource,
    has_scalar_output,
    list_input_names,
    resolve_export_source,
)
from deap_nn.export.graph import (
    CustomFunction,
    Node,
    downcast_losslessly,
    find_inline_nodes,
    sort_topologically,
)
from deap_nn.export.lowering import lower_to_graph
from deap_nn.export.sources import build_factory_source, build_standalone_source
from deap_nn.model import Model
from deap_nn.model.names import resolve_names
from deap_nn.support import array_functions
from deap_nn.support.json_envelope import to_builtin, write_export
from deap_nn.support.paths import FilePath
from deap_nn.tables import NumberColumn
from deap_nn.trees import programs

# Arrays with more than _MAX_LITERAL_SIZE elements are written in base64, which is a quarter of the
# size of a literal and faster to import.
_MAX_LITERAL_SIZE = 64
# The exported module predicts in blocks of rows with about this many intermediate values.
_BLOCK_ELEMENT_COUNT = 2**22

# The format fields are a node's arguments, followed by its data.
_OPERATION_FORMATS = {
    "add": "({0} + {1})",
    "subtract": "({0} - {1})",
    "multiply": "({0} * {1})",
    "divide": "({0} / {1})",
    "negative": "(-{0})",
    "take": "{0}[:, {1}]",
    "affine": "({0} @ {1}.T + {2})",
    "look_up": "look_up({0}[:, 0], {1}, {2}, {3})",
    **{name: f"np.{name}({{0}}, axis=1, keepdims=True)" for name in ("sum", "max", "argmax")},
}
# Maps each operation that NumPy lacks to the module from which its source code is copied.
_DEFINING_MODULES = {
    "distances": standalone,
    "erf": standalone,
    "interpolate": array_functions,
    "look_up": array_functions,
}

_HEADER = '''"""A model exported from deap_nn. It depends only on NumPy.

Call `predict(X)` with an array, a list of rows, a data frame or a dict of columns.
COLUMNS lists the columns in order.
"""'''

_PREDICT_TEMPLATE = '''def {name}(X):
    """Return {result} for the rows of X."""
    values = read_table(X, COLUMNS, {match_by_name}, {allow_missing})
    return compute_in_blocks(compute, values, {block_row_count}){index}'''

_CLASSIFIER_TEMPLATE = '''CLASSES = np.array({labels!r}, {dtype!r})


def predict(X):
    """Return the labels of the rows of X."""
    return {decision}'''

_POLICY_TEMPLATE = '''MEMORY = np.zeros({n_memory})


def reset():
    """Clear the memory. Call it before each episode."""
    MEMORY[:] = 0.0


@np.errstate(all="ignore")
def act(observation):
    """Return the action for one observation, and update the memory."""
    row = np.zeros({n_observations})
    write_observation(observation, {parts!r}, row)
    action, MEMORY[:] = np.split(compute(np.append(row, MEMORY)[None])[0], [{n_actions}])
    return {action}'''


@np.errstate(all="ignore")
def to_python(
    model: Any, path: FilePath | None = None, *, names: Iterable[str] | None = None
) -> str:
    """Return the source of a module that predicts as `model` does, and depends only on NumPy.

    The module defines `predict(X)`, for a classifier also `predict_proba(X)` and `CLASSES`, and for
    a policy `act(observation)` and `reset()`. It encodes text, dates and missing values as the
    estimator does, and contains only the networks that the formula uses.

    Parameters
    ----------
    model : fitted estimator, Network, RadialNetwork or Policy
    path : path, optional
        The file to write. An existing file is replaced, unless it is a checkpoint.
    names : list of str, optional
        Column names of `X`, which override those of the model.

    Examples
    --------
    >>> from deap_nn.networks import Architecture, Network
    >>> module = {}
    >>> exec(to_python(Network(Architecture(1, [], 1), [2, 1], flat=True)), module)
    >>> module["predict"]([[3]])
    array([7.])
    """
    source = resolve_export_source(model)
    if isinstance(source, Formula):
        raise TypeError(
            "model must be a fitted estimator, a network or a Policy; got a Formula, which does "
            "not contain its networks. Pass the estimator instead."
        )
    writer = _NumpyWriter(lower_to_graph(source, len(list_input_names(source))))
    dependencies = [(standalone.__name__, name) for name in ("read_table", "compute_in_blocks")]
    dependencies += writer.dependencies
    if isinstance(source, Policy):
        dependencies.append((observations.__name__, "write_observation"))
    columns = "".join(f"    {record!r},\n" for record in _build_column_records(source, names))
    sections = [
        _HEADER,
        build_standalone_source(*dict.fromkeys(dependencies)),
        *_format_entry_points(source, names is not None, writer.block_row_count),
        writer.function_code,
        "\n".join(["inf, nan = np.inf, np.nan", f"COLUMNS = [\n{columns}]", *writer.definitions]),
    ]
    code = "\n\n\n".join(sections) + "\n"
    if path is not None:
        write_export(path, code.encode())
    return code


def _build_column_records(
    source: ExportSource, names: Iterable[str] | None
) -> list[dict[str, Any]]:
    if not isinstance(source, Model):
        return [NumberColumn(name).record for name in list_input_names(source, names)]
    column_names = resolve_names(names, source.column_names)
    return [
        {key: to_builtin(value) for key, value in column.record.items()} | {"name": name}
        for column, name in zip(source.encoder.columns, column_names, strict=True)
    ]


def _format_entry_points(source: ExportSource, has_names: bool, block_row_count: int) -> list[str]:
    """Return the definitions of the exported module's public functions."""

    def format_predict(name: str, result: str) -> str:
        return _PREDICT_TEMPLATE.format(
            name=name,
            result=result,
            match_by_name=has_names or (isinstance(source, Model) and source.encoder.named),
            allow_missing=isinstance(source, Model),
            block_row_count=block_row_count,
            index="[:, 0]" if has_scalar_output(source) else "",
        )

    if isinstance(source, Policy):
        result = "the actions, followed by the next memory if any,"
        return [format_predict("predict", result), _format_policy_functions(source)]
    if not isinstance(source, Model) or source.classes is None:
        return [format_predict("predict", "the predictions")]
    classes = source.classes
    labels = list(map(to_builtin, classes.astype(str) if classes.dtype.kind in "Mm" else classes))
    if source.loss.exclusive:
        decision = "CLASSES[predict_proba(X).argmax(axis=1)]"
    else:
        decision = "(predict_proba(X) > 0.5).astype(int)"
    return [
        format_predict("predict_proba", "the probabilities of CLASSES"),
        _CLASSIFIER_TEMPLATE.format(labels=labels, dtype=classes.dtype.str, decision=decision),
    ]


def _format_policy_functions(policy: Policy) -> str:
    dtype = "np.float32" if policy.action_kind == "continuous" else "int"
    array_action = f"action.astype({dtype}).reshape({policy.low.shape})"
    return _POLICY_TEMPLATE.format(
        n_memory=policy.n_memory,
        n_observations=policy.n_observations,
        n_actions=policy.low.size,
        parts=[tuple(part) for part in policy.observation_parts],
        action="int(action[0])" if policy.action_kind == "discrete" else array_action,
    )


class _NumpyWriter:
    """Translates a graph to the NumPy function `compute(x)`.

    Attributes
    ----------
    function_code : str
    definitions : list of str
        Statements that define the arrays and custom functions that `compute` refers to.
    dependencies : list of (module, name)
        The functions of this package that `compute` calls.
    block_row_count : int
        The maximum number of rows to pass to one call of `compute`.
    """

    def __init__(self, output: Node) -> None:
        self.definitions: list[str] = []
        self.dependencies: list[tuple[str, str]] = []
        self._factory_names: dict[CustomFunction, str] = {}
        self._expressions: dict[Node, str] = {}
        nodes, lines = sort_topologically(output), ["def compute(x):"]
        inline_nodes = find_inline_nodes(nodes)
        for node in nodes:
            expression = self._format_node(node)
            if node.arguments and node not in inline_nodes:
                name = f"{node.variable_prefix or 'v'}{len(lines)}"
                value = expression[1:-1] if expression.startswith("(") else expression
                lines.append(f"    {name} = {value}")
                expression = name
            self._expressions[node] = expression
        self.function_code = "\n".join([*lines, f"    return {self._expressions[output]}"])
        self.block_row_count = 1 + _BLOCK_ELEMENT_COUNT // sum(node.width for node in nodes)

    def _format_node(self, node: Node) -> str:
        operation = node.operation
        arguments = [self._expressions[argument] for argument in node.arguments]
        match operation:
            case "input":
                return "x"
            case "constant":
                return self._format_value(node.data[0] if node.width > 1 else node.data[0].item())
            case "concatenate":
                return f"np.hstack([{', '.join(arguments)}])"
            case "call":
                return self._format_call(node.data[0], ", ".join(arguments))
        arguments += map(self._format_value, node.data)
        if module := _DEFINING_MODULES.get(operation):
            self.dependencies.append((module.__name__, operation))
        if operation in _OPERATION_FORMATS:
            return _OPERATION_FORMATS[operation].format(*arguments)
        return f"{'' if module else 'np.'}{operation}({', '.join(arguments)})"

    def _format_value(self, value: np.ndarray | float) -> str:
        """Return a scalar's literal, or define an array and return its name."""
        if not isinstance(value, np.ndarray):
            return repr(value)
        if value.size <= _MAX_LITERAL_SIZE or value.dtype.kind == "i":
            expression = f"np.array({value.tolist()})"
        else:
            self.dependencies.append((standalone.__name__, "decode_array"))
            stored = downcast_losslessly(value)
            encoded = base64.b64encode(stored.tobytes()).decode()
            expression = f"decode_array({encoded!r}, {stored.dtype.str!r}, {value.shape})"
        name = f"A{len(self.definitions)}"
        self.definitions.append(f"{name} = {expression}")
        return name

    def _format_call(self, function: CustomFunction, arguments: str) -> str:
        if function not in self._factory_names:
            self._factory_names[function] = name = f"make_function_{len(self._factory_names)}"
            self.definitions.append(f"\n\n{build_factory_source(name, function)}\n\n")
        factory = self._factory_names[function]
        if function.role == "activation":
            return f"{factory}()({arguments}.ravel()).reshape({arguments}.shape)"
        self.dependencies.append((programs.__name__, "apply_elementwise"))
        return f"apply_elementwise({factory}(), np.broadcast_arrays({arguments}))"
