"""Levenberg-Marquardt for small networks, Adam for large ones, and the rule that selects one."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.networks.architecture import Architecture
from deap_nn.networks.kernels.adam import RANDOM_OFFSET_COUNT, run_adam_steps
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.kernels.callbacks import raise_callback_error
from deap_nn.networks.kernels.levenberg import Solver, run_levenberg_steps
from deap_nn.networks.kernels.products import allocate_aligned_full
from deap_nn.networks.links import ignore_underflow
from deap_nn.networks.losses import DEFAULT_LOSSES, Loss
from deap_nn.networks.network import Network
from deap_nn.networks.targets import TASK_LOSSES, Targets, Task
from deap_nn.networks.training_set import TrainingSet
from deap_nn.support.checks import (
    Seed,
    as_generator,
    as_matrix,
    check_choice,
    check_int,
    check_real,
)
from deap_nn.support.deadline import Deadline

# Costs are counted in multiply-adds (flops), of which a core does about 4e10 per second. This is
# the cost of one kernel call. KeyboardInterrupt and deadlines are handled between calls.
_FLOPS_PER_CALL = 1e9

# With `automatic`, training stops when the loss's relative change per step is below this value.
_CONVERGENCE_TOLERANCE = 0.0015
_DECAY_UPDATE_COUNT = 16

MAX_STEPS = 100_000_000
MAX_BATCH_SIZE = 10_000_000
# The limit on rows per batch times network units. Training needs 12 bytes or more for each.
MAX_BATCH_ACTIVATIONS = 2**27
MAX_LEVENBERG_WEIGHTS = 4000
# With fewer than _MIN_LEVENBERG_STEPS steps, a first-order method uses the budget better.
_MIN_LEVENBERG_STEPS = 25
_DEFAULT_FLOP_BUDGET = 2.5e9


def estimate_levenberg_step_flops(shape: Architecture, n_rows: int) -> float:
    """Return the approximate flops of one step: Jacobian, Gauss-Newton matrix and Cholesky."""
    size = shape.n_weights
    per_row = shape.n_outputs * size * (size / 3 + 20) + 100 * shape.n_units
    return n_rows * per_row + size**2 * (size / 2 + 100)


def estimate_adam_row_flops(shape: Architecture) -> float:
    """Return the approximate flops of one forward and backward pass for one row."""
    return 2.0 * shape.n_weights + 15 * shape.n_units + 100 * shape.n_outputs


class TrainingState(NamedTuple):
    """The state of a training run. Later steps overwrite `weights` in place."""

    step_count: int
    weights: np.ndarray
    loss: float


class Trainer:
    """Base class of the trainers. For a custom trainer, subclass it and define `fit`.

    Examples
    --------
    >>> class Descent(Trainer):
    ...     def fit(self, data, weights, deadline=None):
    ...         for _ in range(500):
    ...             weights = weights - 0.1 * data.loss_and_gradient(weights)[1] / len(data.rows)
    ...         return weights
    >>> X = np.linspace(-1, 1, 20)[:, None]
    >>> network = train(Network.untrained(X, X[:, 0], []), X, X[:, 0], trainer=Descent())
    >>> network.predict([[0.5]]).round(3)
    array([0.5])
    """

    def fit(
        self, data: TrainingSet, weights: np.ndarray, deadline: Deadline | None = None
    ) -> np.ndarray:
        """Train from `weights` and return the result. Stop early if `deadline.passed`."""
        raise NotImplementedError

    def refit(
        self, data: TrainingSet, weights: np.ndarray, deadline: Deadline | None = None
    ) -> np.ndarray:
        """Fine-tune the result of `fit` on more rows. By default this calls `fit`."""
        return self.fit(data, weights, deadline)

    def seeded(self, rng: np.random.Generator) -> Self:
        """Return a copy for one training run, which draws its random numbers from `rng`."""
        return copy.deepcopy(self)


@dataclass
class LevenbergMarquardt(Trainer):
    """Full-batch damped Gauss-Newton. An instance retains its decays and damping for `refit`.

    Parameters
    ----------
    steps : int
        The maximum step count. With `automatic`, training stops earlier if the loss converges.
    decay : float
        The penalty is `decay / 2` times the squared weights, added to the loss summed over rows.
    automatic : bool
        After a warm-up at `decay`, MacKay's evidence rule sets one decay per input and layer.
    head_start : int
        The number of initial `Adam` steps. Far from a minimum they are as effective and cheaper.
    """

    steps: int = 200
    decay: float = 0.05
    automatic: bool = True
    head_start: int = 0

    def __post_init__(self) -> None:
        check_int("steps", self.steps, 0, MAX_STEPS)
        check_real("decay", self.decay, 0)
        check_int("head_start", self.head_start, 0, MAX_STEPS)
        self._decays: np.ndarray | None = None
        self._damping = 1.0

    def fit(
        self, data: TrainingSet, weights: np.ndarray, deadline: Deadline | None = None
    ) -> np.ndarray:
        self._reset(data)
        if self.head_start:
            weights = Adam(self.head_start, 0.05, decay=0, random_state=0).fit(
                data, weights, deadline
            )
        warmup_steps = min(self.steps // 4, 10)
        return self._run(data, weights, self.steps, warmup_steps, deadline)

    def refit(
        self, data: TrainingSet, weights: np.ndarray, deadline: Deadline | None = None
    ) -> np.ndarray:
        return self._run(data, weights, self.steps // 6 + 1, 1, deadline)

    def rounds(
        self, data: TrainingSet, weights: np.ndarray, stride: int
    ) -> Iterator[TrainingState]:
        """Take all steps at a fixed decay, and yield the state after every `stride` steps.

        The caller must enter `single_threaded_blas`.
        """
        self._reset(data)
        return self._iterate_steps(
            data, data.copy_weights(weights), np.zeros(self.steps, np.bool_), stride
        )

    def _reset(self, data: TrainingSet) -> None:
        self._decays, self._damping = None, 0.01 * len(data.rows)

    def _run(
        self,
        data: TrainingSet,
        weights: np.ndarray,
        steps: int,
        warmup_steps: int,
        deadline: Deadline | None,
    ) -> np.ndarray:
        weights, decay_update_mask = data.copy_weights(weights), np.zeros(steps, dtype=np.bool_)
        decay_update_mask[warmup_steps::4] = self.automatic
        step_flops = estimate_levenberg_step_flops(data.network.architecture, len(data.rows))
        stride = min(1 + int(_FLOPS_PER_CALL / step_flops), 12 if self.automatic else steps + 1)
        previous_loss = np.inf
        with single_threaded_blas:
            for _, _, loss in self._iterate_steps(data, weights, decay_update_mask, stride):
                has_converged = (
                    self.automatic
                    and abs(previous_loss - loss) < _CONVERGENCE_TOLERANCE * stride * loss
                )
                if has_converged or (deadline is not None and deadline.passed):
                    break
                previous_loss = loss
        return weights.astype(np.float64)

    def _iterate_steps(
        self, data: TrainingSet, weights: np.ndarray, decay_update_mask: np.ndarray, stride: int
    ) -> Iterator[TrainingState]:
        """Train `weights` in place, with one step per element of `decay_update_mask`."""
        if len(weights) > MAX_LEVENBERG_WEIGHTS:
            raise ValueError(
                f"Levenberg-Marquardt takes at most {MAX_LEVENBERG_WEIGHTS} weights; this network "
                f"has {len(weights)}. Use Adam."
            )
        workspace = data.create_workspace(256)
        target_count = float(np.count_nonzero(data.target_weights[data.rows]))
        solver = self._create_solver(data, len(workspace.column_buffer))
        for start in range(0, len(decay_update_mask), stride):
            mask = decay_update_mask[start : start + stride]
            self._damping, loss = run_levenberg_steps(
                workspace, solver, weights, mask, self._damping, target_count
            )
            raise_callback_error()
            yield TrainingState(start + len(mask), weights, loss)

    def _create_solver(self, data: TrainingSet, block: int) -> Solver:
        groups = _assign_decay_groups(data.network)
        size, dtype = len(groups), data.dtype
        if self._decays is None:
            self._decays = np.full(groups.max() + 1, float(self.decay))
        return Solver(
            groups=groups,
            decays=self._decays,
            group_sums=np.empty((2, len(self._decays))),
            jacobian=allocate_aligned_full((size, block), 0, dtype),
            block_curvature=np.zeros((size, size), dtype),
            curvature=np.empty((size, size)),
            factor=np.empty((size, size)),
            gradient=np.empty(size, dtype),
            trial=np.empty(size, dtype),
            step=np.empty(size),
            status=np.zeros(1, np.int32),
            pearson_statistic=np.zeros(1),
        )


def _assign_decay_groups(network: Network) -> np.ndarray:
    """Return each weight's decay group: by column for inputs, otherwise by layer and bias."""
    shape, columns = network.architecture, network.inputs.columns
    groups = np.empty(shape.n_weights, dtype=np.int64)
    # A column has separate groups for its smooth feature, its ramps, and its skip weights.
    by_column = 2 * len(shape.links) + 4 * columns + network.inputs.is_ramp
    for layer, matrix in enumerate(shape.matrices(groups)):
        if layer > len(shape.hidden):
            matrix[:] = by_column + 2
        else:
            matrix[:, :-1], matrix[:, -1] = 2 * layer if layer else by_column, 2 * layer + 1
    return groups


@dataclass
class Adam(Trainer):
    """Mini-batch AdamW, with a linear warm-up and linear decay of the learning rate.

    Parameters
    ----------
    steps : int
        At most 100,000,000.
    rate : float
        The peak learning rate.
    decay : float
        Each step shrinks the weights, but not the biases, by `decay` times the learning rate.
    dropout : float
        The probability of dropping a hidden unit for a row.
    batch_size : int
        At most 10,000,000. A batch's rows times the network's units must not exceed 2**27.
    random_state : int, Generator or None
    sparse : bool
        Increase the decay of inputs whose weights are small relative to the largest ones. Like the
        evidence rule, this suppresses irrelevant inputs.
    noise : float
        The standard deviation of Gaussian noise on the scaled inputs, which smooths the network.
    """

    steps: int = 2000
    rate: float = 0.03
    decay: float = 0.02
    dropout: float = 0.0
    batch_size: int = 64
    random_state: Seed = None
    sparse: bool = False
    noise: float = 0.0

    def __post_init__(self) -> None:
        check_int("steps", self.steps, 0, MAX_STEPS)
        check_real("rate", self.rate, 0)
        check_real("decay", self.decay, 0)
        check_real("dropout", self.dropout, 0, 0.95)
        check_int("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        check_real("noise", self.noise, 0)
        self._rng = as_generator(self.random_state)

    def seeded(self, rng: np.random.Generator) -> Self:
        return replace(self, random_state=rng)

    def fit(
        self, data: TrainingSet, weights: np.ndarray, deadline: Deadline | None = None
    ) -> np.ndarray:
        return self._run(data, weights, self.steps, self.rate, deadline)

    def refit(
        self, data: TrainingSet, weights: np.ndarray, deadline: Deadline | None = None
    ) -> np.ndarray:
        return self._run(data, weights, 2 * self.steps // 5 + 1, 0.7 * self.rate, deadline)

    def _run(
        self,
        data: TrainingSet,
        weights: np.ndarray,
        steps: int,
        rate: float,
        deadline: Deadline | None,
    ) -> np.ndarray:
        shape = data.network.architecture
        if min(self.batch_size, len(data.rows)) * shape.n_units > MAX_BATCH_ACTIVATIONS:
            raise ValueError(
                f"batch_size must be at most {MAX_BATCH_ACTIVATIONS // shape.n_units} for a "
                f"network of {shape.n_units} units; got {self.batch_size}."
            )
        workspace = data.create_workspace(self.batch_size)
        weights = data.copy_weights(weights)
        moments = np.zeros((3, len(weights)), data.dtype)
        decays = np.full_like(weights, self.decay)
        for matrix in shape.matrices(decays)[: len(shape.hidden) + 1]:
            matrix[:, -1] = 0
        draws = self._rng.random(
            len(workspace.derivatives) + RANDOM_OFFSET_COUNT if self.dropout else 0
        )
        masks = ((draws >= self.dropout) / (1 - self.dropout)).astype(data.dtype)
        input_count = len(workspace.scaling) * len(workspace.column_buffer)
        n_draws = input_count + RANDOM_OFFSET_COUNT if self.noise else 0
        noise = (self.noise * self._rng.standard_normal(n_draws)).astype(data.dtype)
        stride = 1 + int(
            _FLOPS_PER_CALL / (estimate_adam_row_flops(shape) * len(workspace.column_buffer))
        )
        stride = min(stride, 1 + steps // _DECAY_UPDATE_COUNT) if self.sparse else stride
        with single_threaded_blas:
            for start in range(0, steps, stride):
                if self.sparse:
                    self._update_decays(shape.matrices(weights)[0], shape.matrices(decays)[0])
                progress = (np.arange(start, min(start + stride, steps)) + 0.5) / steps
                schedule = np.minimum(progress / 0.05, (1 - progress) / 0.95)
                rates, seed = (rate * schedule).astype(data.dtype), int(self._rng.integers(2**62))
                run_adam_steps(
                    workspace, weights, moments, decays, rates, start, masks, noise, seed
                )
                raise_callback_error()
                if deadline is not None and deadline.passed:
                    break
        return weights.astype(np.float64)

    def _update_decays(self, weights: np.ndarray, decays: np.ndarray) -> None:
        squared_norms = np.square(weights[:, :-1], dtype=np.float64).sum(axis=0) + 1e-12
        reference = np.average(squared_norms, weights=squared_norms)
        decays[:, :-1] = np.minimum(
            self.decay * reference / squared_norms, 0.5 / max(self.rate, 1e-9)
        )


def run_trainer(
    trainer: Trainer, data: TrainingSet, weights: np.ndarray, deadline: Deadline | None = None
) -> np.ndarray:
    """Call `trainer.fit`, and validate the shape of the weights that it returns."""
    name = f"The weights that {type(trainer).__name__}.fit returns"
    return data.check_weights(trainer.fit(data, weights, deadline), name)


def choose_trainer(
    architecture: Architecture, row_count: int, flop_budget: float = _DEFAULT_FLOP_BUDGET
) -> type[LevenbergMarquardt | Adam]:
    """Return `LevenbergMarquardt` if `flop_budget` allows enough of its steps, else `Adam`."""
    step_count = flop_budget / estimate_levenberg_step_flops(architecture, row_count)
    return LevenbergMarquardt if step_count >= _MIN_LEVENBERG_STEPS else Adam


def create_default_trainer(network: Network, n_rows: int) -> Trainer:
    """Return the trainer that `train` uses by default."""
    if choose_trainer(network.architecture, n_rows) is LevenbergMarquardt:
        return LevenbergMarquardt(head_start=300)
    # A step changes all of a neuron's weights, so wider layers need a lower learning rate.
    rate = min(Adam.rate, 0.15 / max(network.architecture.widths) ** 0.5)
    return Adam(max(4000, n_rows // 2), rate)


@ignore_underflow
def train(
    network: Network,
    X: ArrayLike,
    y: ArrayLike | Targets,
    *,
    loss: str | Loss | None = None,
    sample_weight: ArrayLike | None = None,
    trainer: Trainer | Literal["auto"] = "auto",
    random_state: Seed = None,
) -> Network:
    """Return a copy of `network` that is trained further on raw `X` and `y`.

    The default trainer is Levenberg-Marquardt, or Adam where that would be slow. The default loss
    depends on the network's link.

    Raises
    ------
    FloatingPointError
        If training diverged.

    Examples
    --------
    >>> X = np.linspace(-3, 3, 100)[:, None]
    >>> y = np.sin(X[:, 0])
    >>> network = train(Network.untrained(X, y, hidden=5, random_state=0), X, y)
    >>> bool(np.abs(network.predict(X) - y).max() < 0.01)
    True
    """
    X = as_matrix("X", X)
    default_loss = DEFAULT_LOSSES[network.link]
    task: Task = next(
        (task for task, task_loss in TASK_LOSSES.items() if task_loss is default_loss), "regression"
    )
    data = TrainingSet(network, X, Targets.of(y, len(X), task, sample_weight, loss or default_loss))
    if not isinstance(trainer, Trainer):
        check_choice("trainer, unless it is a Trainer,", trainer, ["auto"])
        trainer = create_default_trainer(network, len(X))
    if random_state is not None:
        trainer = trainer.seeded(as_generator(random_state))
    trained = [
        run_trainer(trainer, data, weights.copy()) for weights in np.atleast_2d(network.weights)
    ]
    if not np.isfinite(trained).all():
        raise FloatingPointError(f"Training diverged under {trainer!r}. Try a lower rate.")
    return network.with_weights(np.reshape(trained, network.weights.shape))
