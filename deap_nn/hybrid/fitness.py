"""The fitness functions of the hybrid GA and of the standard GA."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from deap_nn.evolution import BatchEvaluator, Fitness, FitnessMax, FitnessMin, Toolbox
from deap_nn.evolution.batching import CURRENT_N_JOBS
from deap_nn.evolution.individuals import Individual, write_genes
from deap_nn.evolution.run import check_budget
from deap_nn.hybrid.backpropagation import (
    UPDATES_PER_CALL,
    BinaryDataset,
    TrainingRun,
    append_bias_column,
    check_learning_parameters,
    train_per_pattern,
)
from deap_nn.hybrid.genome import Layout, check_network_size
from deap_nn.hybrid.kernels import compute_activations, count_errors, train_outputs
from deap_nn.hybrid.local_search import limit_jobs, minimize_loss, minimize_until_solved
from deap_nn.networks import Architecture, Network, Scaling, Targets, TrainingSet
from deap_nn.networks.activations import as_activation
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.kernels.products import allocate_aligned, allocate_aligned_full
from deap_nn.networks.links import apply_link
from deap_nn.networks.scaling import TARGET_MARGIN
from deap_nn.networks.training_set import scale_targets
from deap_nn.support.checks import check_choice, check_int, check_real
from deap_nn.support.deadline import Deadline
from deap_nn.support.parallel import count_workers, run_tasks

# Individuals are evaluated in blocks that are padded to a fixed lane count, so that a fitness does
# not depend on its batch. Up to _MAX_CACHED_ACTIVATIONS per lane, wide blocks fit the CPU cache.
_WIDE_LANE_COUNT = 128
_NARROW_LANE_COUNT = 32
_MAX_CACHED_ACTIVATIONS = 1000
_ACTIVATIONS_PER_CHUNK = 2**16
# With fewer rows, evaluating a block is faster than dispatching it to a thread.
_MIN_ROWS_FOR_THREADS = 2000
_OUTPUT_LAYER_STEPS = 10
# The limits on rows times hidden neurons. Backpropagation stores a block of individuals at once.
_MAX_BACKPROP_ACTIVATIONS = 2**25
_MAX_SOLVER_ACTIVATIONS = 2**28


class FitnessAnswersLoss(Fitness):
    """Maximizes the number of correct outputs, and breaks ties by minimizing a loss."""

    weights = (1.0, -1.0)


class GenomeEvaluator(BatchEvaluator):
    """The base of the fitness functions that score the network of a genome on `X` and `targets`."""

    def __init__(
        self,
        X: np.ndarray,
        targets: Targets,
        layout: Layout,
        tolerance: float,
        fitness: type[Fitness],
    ) -> None:
        self.X, self.targets, self.layout, self.fitness = X, targets, layout, fitness
        self.tolerance = check_real("tolerance", tolerance, 0, 0.5)
        self.target = float(np.count_nonzero(targets.weights))

    def identity(self) -> tuple[object, ...]:
        coding, loss = self.layout.coding, self.targets.loss
        functions = [
            function.name if function.built_in else function
            for function in (as_activation(self.layout.activation), loss)
        ]
        data = self.X, self.targets.values, self.targets.weights
        encoding = coding.code, coding.bits, coding.limit, self.layout.widths
        return *data, *encoding, *functions, loss.quantile, self.tolerance

    def loss(self, individual: Individual) -> float:
        """Return the number of wrong outputs of an evaluated `individual`."""
        return float(self.target - individual.fitness.values[0])

    def _count_wrong_outputs(self, outputs: np.ndarray, targets: Targets) -> float:
        """Return the total weight of the `outputs` beyond `tolerance`; 0.5 is always wrong."""
        errors = np.abs(outputs - targets.values)
        return float(targets.weights[(errors > self.tolerance) | (errors == 0.5)].sum())


class CountedAnswers(GenomeEvaluator):
    """Trains the output layer by backpropagation, and counts the outputs near their targets.

    The output layer starts from the genome's weights if it has any, and otherwise from zero.

    Parameters
    ----------
    patterns : BinaryDataset
    layout : Layout
    steps : int
        The number of passes of per-pattern updates; 0 in the standard GA.
    rate : float
        The learning rate.
    signal : {"difference", "atanh"}
    tolerance : float
        The maximum absolute error of a correct output. An output of 0.5 is never correct.
    tie_break : bool
        Whether the mean squared error is a second objective.
    """

    def __init__(
        self,
        patterns: BinaryDataset,
        layout: Layout,
        steps: int = 30,
        rate: float = 1.0,
        signal: str = "difference",
        tolerance: float = 0.5,
        tie_break: bool = False,
    ) -> None:
        check_learning_parameters(rate, signal)
        if layout.activation != "sigmoid":
            raise ValueError(
                f"activation must be 'sigmoid' under backpropagation; got {layout.activation!r}."
            )
        fitness = FitnessAnswersLoss if tie_break else FitnessMax
        super().__init__(patterns.X, patterns.targets, layout, tolerance, fitness)
        self.dataset, self.rate, self.signal = patterns, rate, signal
        self.steps, row_count = check_int("steps", steps, 0), len(self.X)
        if steps:
            _check_activation_count(layout, row_count, _MAX_BACKPROP_ACTIVATIONS)
        self._inputs, self._target_values, self._target_weights = (
            array.astype(np.float32, order="C")
            for array in (patterns.inputs, self.targets.values, self.targets.weights)
        )
        fits_cache = row_count * (layout.hidden + 1) <= _MAX_CACHED_ACTIVATIONS
        self._lane_count = _WIDE_LANE_COUNT if fits_cache else _NARROW_LANE_COUNT
        self.batch_size = None if row_count < _MIN_ROWS_FOR_THREADS else self._lane_count

    def identity(self) -> tuple[object, ...]:
        return *super().identity(), self.steps, self.rate, self.signal

    def evaluate_batch(self, individuals: Sequence[Individual]) -> np.ndarray:
        weights, size = self.layout.weights(individuals), self._lane_count
        blocks = (weights[start : start + size] for start in range(0, len(weights), size))
        wrong_counts, squared_errors = np.hstack([self._score_block(block)[0] for block in blocks])
        scores = np.column_stack([self.target - wrong_counts, squared_errors / self.target])
        return scores[:, : len(self.fitness.weights)]

    def _score_block(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `count_errors` totals and the (outputs, hidden + 1, lanes) output layers."""
        layout, genome_count, lane_count = self.layout, len(weights), self._lane_count
        hidden_genes, output_genes = layout.split(np.clip(weights, -1e30, 1e30))
        hidden_layer = allocate_aligned_full(
            (layout.n_inputs + 1, layout.hidden + 1, lane_count), 0, np.float32
        )
        output_layer = np.zeros((self.targets.n_outputs, *hidden_layer.shape[1:]), np.float32)
        hidden_layer[:, :-1, :genome_count] = hidden_genes.transpose(2, 1, 0)
        output_layer[: layout.n_outputs, :, :genome_count] = output_genes.transpose(1, 2, 0)
        # Training requires the activations of all rows. Counting can use cache-sized chunks.
        row_count, cached_rows = len(self.X), 1 + _ACTIVATIONS_PER_CHUNK // hidden_layer[0].size
        chunk_size = row_count if self.steps else min(row_count, cached_rows)
        buffer = allocate_aligned((chunk_size, *hidden_layer.shape[1:]), np.float32)
        scratch, totals = np.empty(lane_count, np.float32), np.zeros((2, lane_count))
        for start in range(0, row_count, chunk_size):
            rows, activations = slice(start, start + chunk_size), buffer[: row_count - start]
            compute_activations(self._inputs[rows], hidden_layer, activations)
            if self.steps:
                self._train_output_layer(activations, output_layer, scratch)
            targets = self._target_values[rows], self._target_weights[rows]
            count_errors(activations, *targets, self.tolerance, output_layer, scratch, totals)
        return totals[:, :genome_count], output_layer

    def _train_output_layer(
        self, activations: np.ndarray, weights: np.ndarray, scratch: np.ndarray
    ) -> None:
        values, rates = self._target_values, np.float32(self.rate) * self._target_weights
        passes_per_call = 1 + UPDATES_PER_CALL // (values.size * (self.layout.hidden + 1))
        for start in range(0, self.steps, passes_per_call):
            passes, use_atanh = min(passes_per_call, self.steps - start), self.signal == "atanh"
            train_outputs(activations, values, rates, passes, use_atanh, weights, scratch)

    def decode(self, individual: Individual) -> Network:
        """Return the network that the fitness scored, including its output layer."""
        weights = self.layout.weights([individual])
        layers = self.layout.split(weights)[0], self._score_block(weights)[1][..., 0]
        return self.dataset.template.with_weights(np.concatenate(layers, axis=None))

    def finish(
        self,
        individual: Individual,
        iterations: int = 20_000,
        target: float = 0.001,
        max_time: float | None = None,
    ) -> TrainingRun:
        """Train both layers of the decoded network to a mean squared error of `target`."""
        weights = self.decode(individual).weights
        return train_per_pattern(
            self.dataset, weights, self.rate, self.signal, iterations, target, max_time
        )


class CountedPredictions(GenomeEvaluator):
    """Computes the fitness of `CountedAnswers(steps=0)` for any depth and activation."""

    def __init__(
        self, dataset: BinaryDataset, layout: Layout, tolerance: float, tie_break: bool
    ) -> None:
        fitness = FitnessAnswersLoss if tie_break else FitnessMax
        super().__init__(dataset.X, dataset.targets, layout, tolerance, fitness)
        architecture, weights = layout.architecture(layout.n_outputs), np.zeros(layout.n_weights)
        self.template = replace(dataset.template, architecture=architecture, weights=weights)

    def evaluate_batch(self, individuals: Sequence[Individual]) -> np.ndarray:
        targets, scores = self.targets, []
        for weights in self.layout.weights(individuals):
            outputs = self.template.with_weights(weights).predict(self.X).reshape(len(targets), -1)
            loss = (targets.weights * (outputs - targets.values) ** 2).sum() / self.target
            scores.append((self.target - self._count_wrong_outputs(outputs, targets), loss))
        return np.array(scores)[:, : len(self.fitness.weights)]

    def decode(self, individual: Individual) -> Network:
        """Return the network that the fitness scored."""
        return self.template.with_weights(self.layout.weights([individual])[0])


class SolvedOutputs(GenomeEvaluator):
    """Fits the output layer to a genome's hidden layer, and scores the network.

    The fit is ridge regression under squared error, and otherwise ten Newton steps from zero.

    Parameters
    ----------
    X : ndarray of shape (rows, inputs)
    targets : Targets
    layout : Layout
    goal : {"answers", "loss"}
        "answers" maximizes the number of correct outputs, and breaks ties by the loss. "loss"
        minimizes the loss only.
    decay : float
        The loss (half the squared error for numbers, log loss for classes) is summed over rows, has
        `decay / 2` times the squared weights added, and is then divided by the number of rows.
    tolerance : float
        The maximum absolute error of a correct output.
    rows : ndarray, optional
        The indices of the rows that evolution uses. `finish` uses all rows.
    """

    def __init__(
        self,
        X: np.ndarray,
        targets: Targets,
        layout: Layout,
        goal: str,
        decay: float,
        tolerance: float = 0.5,
        rows: np.ndarray | None = None,
    ) -> None:
        self.counts_outputs = check_choice("goal", goal, ("answers", "loss")) == "answers"
        if self.counts_outputs and targets.loss.numeric:
            raise ValueError("goal='answers' requires classes, or y of 0 and 1; use goal='loss'.")
        fitness = FitnessAnswersLoss if self.counts_outputs else FitnessMin
        super().__init__(X, targets, layout, tolerance, fitness)
        self.decay = check_real("decay", decay, 1e-9, 1e9)
        self.rows = np.arange(len(X)) if rows is None else rows
        check_network_size(layout, targets.n_outputs)
        _check_activation_count(layout, len(self.rows), _MAX_SOLVER_ACTIVATIONS)
        # A regression network extrapolates as far as the limits of its outputs allow.
        inputs = Scaling.standard(X, reach=TARGET_MARGIN if targets.loss.numeric else 0.5)
        inputs = inputs if self.counts_outputs else inputs.curved(X)
        architecture, outputs = layout.architecture(targets.n_outputs), Scaling.of_targets(targets)
        zeros = np.zeros(architecture.n_weights)
        self.template = Network(architecture, zeros, inputs, outputs, targets.link, targets.flat)
        self._sample_X = X if rows is None else X[rows]
        self._sample_targets = scale_targets(targets.take(self.rows), self.template.outputs)
        weights = self._sample_targets.weights
        self.target = float(np.count_nonzero(weights))
        # Outputs with equal row weights share one Gram matrix.
        weights = weights[:, :1] if (weights == weights[:, :1]).all() else weights
        self._gram_weights = weights.T[:, None]
        output_layer = Architecture(layout.hidden, (), targets.n_outputs)
        self._output_layer = Network(
            output_layer, np.zeros(output_layer.n_weights), link=targets.link
        )
        self._cached_solution = b"", (zeros, zeros)

    @cached_property
    def all_data(self) -> TrainingSet:
        """The training set of all rows. It requires a differentiable activation."""
        return TrainingSet(self.template, self.X, self.targets)

    @cached_property
    def data(self) -> TrainingSet:
        """The training set of `rows`."""
        return self.all_data.take(self.rows)

    def identity(self) -> tuple[object, ...]:
        return *super().identity(), self.counts_outputs, self.decay, self.rows

    def evaluate_batch(self, individuals: Sequence[Individual]) -> list[tuple[float, ...]]:
        layers = self.layout.weights(individuals)
        distinct_layers = {layer.tobytes(): layer for layer in layers}
        with single_threaded_blas:
            values = {key: self._score_layer(layer) for key, layer in distinct_layers.items()}
        return [values[layer.tobytes()] for layer in layers]

    def _score_layer(self, hidden_layer: np.ndarray) -> tuple[float, ...]:
        if not np.isfinite(hidden_layer).all():
            return (np.nan,) * len(self.fitness.weights)
        weights, scores = self._solve_cached(hidden_layer)
        total_loss = self._sample_targets.row_losses(scores).sum()
        loss = (total_loss + self.decay / 2 * (weights @ weights)) / len(self.rows)
        return (self.target - self._count_errors(scores), loss) if self.counts_outputs else (loss,)

    def _count_errors(self, scores: np.ndarray) -> float:
        return self._count_wrong_outputs(
            apply_link(scores, self.template.link), self._sample_targets
        )

    def _solve_cached(self, hidden_layer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # `improve`, `evaluate` and `decode` request the same solution consecutively.
        key, solution = self._cached_solution
        if key != hidden_layer.tobytes():
            solution = self._solve_output_layer(hidden_layer)
            self._cached_solution = hidden_layer.tobytes(), solution
        return solution

    def _solve_output_layer(self, hidden_layer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights of both layers, and the network's scores on `rows`."""
        targets, zeros = self._sample_targets, self._output_layer.weights
        network = self.template.with_weights(np.concatenate([hidden_layer, zeros]))
        activations = network.hidden_outputs(self._sample_X)
        design_matrix = append_bias_column(activations)
        width = design_matrix.shape[1]
        if targets.loss.quadratic:
            ridge = self.decay * np.eye(width)
            grams = (design_matrix.T * self._gram_weights) @ design_matrix + ridge
            moments = (targets.values * targets.weights).T @ design_matrix
            output_layer = np.linalg.solve(grams, moments[..., None])[..., 0]
        else:
            data = TrainingSet(self._output_layer, activations, targets)
            weights = minimize_loss(data, zeros, self.decay, _OUTPUT_LAYER_STEPS)
            output_layer = weights.reshape(-1, width)
        return np.concatenate([hidden_layer, output_layer.ravel()]), design_matrix @ output_layer.T

    def decode(self, individual: Individual) -> Network:
        """Return the network that the fitness scored, including its output layer."""
        with single_threaded_blas:
            weights, _ = self._solve_cached(self.layout.weights([individual])[0])
        return self.template.with_weights(weights.copy())

    def loss(self, individual: Individual) -> float:
        """Return the number of wrong outputs of an evaluated `individual`, or else its loss."""
        return (
            super().loss(individual) if self.counts_outputs else float(individual.fitness.values[0])
        )

    def improve(
        self,
        individuals: Sequence[Individual],
        steps: int = 20,
        deadline: Deadline | None = None,
        toolbox: Toolbox | None = None,
    ) -> Sequence[Individual]:
        """Train each individual's network, and write the hidden layer back into its genome.

        With goal="answers", a training ends when it stagnates or all outputs are correct. If that
        reaches `toolbox.defaults.target`, the remaining individuals become copies of the solution.
        """
        check_int("steps", steps, 0)
        if not len(individuals):
            return individuals
        has_target = toolbox is not None and toolbox.defaults.target == self.target
        layers = self.layout.weights(individuals)
        with single_threaded_blas:
            trained_layers = list(
                self._train_layers(layers, steps, deadline or Deadline(), has_target)
            )
        # Copies of the solution cost no evaluation, because its output layer is cached.
        trained_layers += trained_layers[-1:] * (len(individuals) - len(trained_layers))
        write_genes(individuals, self.layout.coding.encode(np.array(trained_layers)))
        for individual in individuals:
            del individual.fitness.values
        return individuals

    def _train_layers(
        self, layers: np.ndarray, steps: int, deadline: Deadline, stop_at_solution: bool
    ) -> Iterator[np.ndarray]:
        worker_count = count_workers(limit_jobs(self.data, steps, CURRENT_N_JOBS.get()))
        batch_size = worker_count if stop_at_solution and self.counts_outputs else len(layers)
        for start in range(0, len(layers), batch_size):
            tasks = [(layer, steps, deadline) for layer in layers[start : start + batch_size]]
            for layer, is_solved in run_tasks(
                SolvedOutputs._train_layer, tasks, worker_count, shared=self
            ):
                yield layer
                if is_solved and stop_at_solution:
                    return

    def _train_layer(
        self, hidden_layer: np.ndarray, steps: int, deadline: Deadline
    ) -> tuple[np.ndarray, bool]:
        """Return the trained `hidden_layer`, and whether all of its outputs are correct."""
        with single_threaded_blas:
            weights, scores = self._solve_cached(hidden_layer)
            is_solved = self.counts_outputs and not self._count_errors(scores)
            if not self.counts_outputs:
                weights = minimize_loss(self.data, weights, self.decay, steps, deadline)
            elif not is_solved:
                weights, is_solved = minimize_until_solved(
                    self.data, weights, self.decay, steps, deadline, self._is_solution
                )
        return weights[: len(hidden_layer)], is_solved

    def _is_solution(self, weights: np.ndarray) -> bool:
        if self._count_errors(self.template.with_weights(weights).scores(self._sample_X)):
            return False
        # The fitness quantizes the hidden layer and refits the output layer, which can add errors.
        coding = self.layout.coding
        hidden_layer = coding.decode(coding.encode(weights[: self.layout.n_weights]))
        return not self._count_errors(self._solve_cached(hidden_layer)[1])

    def finish(
        self, individual: Individual, iterations: int = 100, max_time: float | None = None
    ) -> TrainingRun:
        """Train both layers of the decoded network on all rows. Log the loss before and after."""
        check_int("iterations", iterations, 0)
        check_budget(None, None, max_time)
        run, deadline, start_time = TrainingRun(), Deadline(max_time), time.perf_counter()
        data, weights = self.all_data, self.decode(individual).weights
        for steps in (0, iterations):
            weights = minimize_loss(data, weights, self.decay, steps, deadline)
            total_loss = data.loss_and_gradient(weights)[0] + self.decay / 2 * (weights**2).sum()
            losses, seconds = [float(total_loss) / len(self.X)], time.perf_counter() - start_time
            run.record(self.template.with_weights(weights), losses, seconds)
        run.stop_reason = "max_time" if deadline.passed else "generations"
        return run


def _check_activation_count(layout: Layout, row_count: int, max_count: int) -> None:
    if row_count * layout.hidden > max_count:
        raise ValueError(
            f"hidden times the number of rows must be at most {max_count:,}; got "
            f"hidden={layout.hidden} and {row_count:,} rows."
        )
