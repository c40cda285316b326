import numpy as np
import pytest

from deap_nn.export.graph import sort_topologically
from deap_nn.export.lowering import Lowering


@pytest.mark.parametrize(
    "function",
    [
        np.asarray,
        np.cumsum,
        bool,
        lambda X: X[0],
        lambda X: np.sum(X, axis=0),
        lambda X: X + X[:, 0],
        lambda X: X + np.ones((2, 2)),
        lambda X: np.exp(X, out=X),
    ],
)
def test_untraceable_operation_raises_type_error(function):
    with pytest.raises(TypeError):
        function(Lowering().create_input(2))


def test_tracing_removes_duplicate_and_identity_operations():
    X = Lowering().create_input(2)
    result = np.tanh(X * 1 + 0) - np.tanh(np.clip(X[:, [1, 0]][:, [1, 0]], -np.inf, np.inf))
    assert [node.operation for node in sort_topologically(result.node)] == [
        "input",
        "tanh",
        "subtract",
    ]
