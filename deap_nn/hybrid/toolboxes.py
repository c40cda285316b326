"""The toolboxes of the hybrid GA and of the standard GA, and their presets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
from deap import base
from numpy.typing import ArrayLike

from deap_nn.evolution import Defaults, FitnessMax, FitnessMin, Noise, Toolbox
from deap_nn.evolution.batching import find_unbound_parameter
from deap_nn.evolution.individuals import Individual
from deap_nn.evolution.run import check_budget
from deap_nn.hybrid import genome, operators
from deap_nn.hybrid.backpropagation import BinaryDataset, convert_binary_targets
from deap_nn.hybrid.fitness import CountedAnswers, CountedPredictions, SolvedOutputs
from deap_nn.hybrid.genome import Coding, Layout
from deap_nn.networks import Activation, Loss, Network, Targets
from deap_nn.networks.activations import as_activation
from deap_nn.networks.targets import Task
from deap_nn.networks.training_set import check_differentiable
from deap_nn.support.checks import PRESETS, Seed, as_matrix, check_choice, check_int, check_real

# The settings that have an effect under only one value of `output`, or only with X and y.
_SETTINGS_BY_OUTPUT = {
    "backprop": ("rate", "signal", "tie_break"),
    "solved": ("goal", "decay", "max_rows"),
}
_DATA_SETTINGS = ("sample_weight", "steps", "rate", "signal", "tolerance", "tie_break")


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of the toolboxes. The defaults are the values of the paper.

    Attributes
    ----------
    code : {"binary", "gray", "real"}
    bits : int
    limit : float
        See `Coding`. If `spread` is set, `hybrid.toolbox` defaults to `min(30, 2 ** (bits / 2))`.
    spread : float or None
        The scale of initial weights; see `Layout`.
    activation : str or Activation
        The activation of the hidden neurons. Backpropagation requires "sigmoid".
    cxpb : float
        The probability that a pair of parents is crossed.
    align : bool
        Whether to apply `align_neurons` before crossover.
    mutation : {"genes", "neurons"}
        Flip bits (or add noise to real genes), or replace whole neurons.
    indpb : float
        The mutation probability per bit or per neuron. A real gene counts as `bits` bits.
    shrink : float or None
        With mutation="neurons": the maximum factor on a mutant's weights; see `mut_neuron`.
    p : float
        The parameter of `sel_rank`.
    output : {"backprop", "solved"}
        The method by which the fitness trains the output layer.
    steps : int
        With "backprop", the passes per evaluation; with "solved", the maximum steps of `improve`.
    tolerance : float
        The maximum absolute error of a correct output, from 0 to 0.5.
    rate : float
    signal : {"difference", "atanh"}
    tie_break : bool
        With "backprop": the learning rate, the error signal, and whether the error breaks ties.
    goal : {"answers", "loss"} or None
    decay : float
    max_rows : int or None
        With "solved": see `SolvedOutputs`. The default goal is "loss" for numeric targets, and
        otherwise "answers". Evolution uses a sample of `max_rows` rows; `finish` uses all rows.
    population_size, generations : int
        The defaults of `evolve`.
    """

    code: str = "binary"
    bits: int = 16
    limit: float = 30.0
    spread: float | None = None
    activation: str | Activation = "sigmoid"
    cxpb: float = 0.7
    align: bool = False
    mutation: str = "genes"
    indpb: float = 0.001
    p: float = 0.99
    output: str = "backprop"
    steps: int = 30
    tolerance: float = 0.5
    rate: float = 1.0
    signal: str = "difference"
    tie_break: bool = False
    goal: str | None = None
    decay: float = 3e-4
    max_rows: int | None = None
    population_size: int = 100
    generations: int = 5000
    shrink: float | None = None

    def __post_init__(self) -> None:
        for name in ("cxpb", "indpb", "p"):
            check_real(name, getattr(self, name), 0, 1)
        for name in ("align", "tie_break"):
            check_choice(name, getattr(self, name), (True, False))
        check_choice("mutation", self.mutation, ("genes", "neurons"))
        if self.shrink is not None:
            check_real("shrink", self.shrink, 0, 1)
        check_choice("output", self.output, _SETTINGS_BY_OUTPUT)

    def changed(self, changes: dict[str, Any]) -> Self:
        """Return a copy with `changes` applied. Raise ValueError if one would have no effect."""
        names = [field.name for field in fields(self)]
        if unknown := [name for name in changes if name not in names]:
            raise TypeError(f"{unknown[0]} is not a setting; the settings are {', '.join(names)}.")
        settings = replace(self, **changes)
        for output, output_settings in _SETTINGS_BY_OUTPUT.items():
            unused = [name for name in output_settings if name in changes]
            if unused and output != settings.output:
                raise ValueError(
                    f"{unused[0]} requires output={output!r}; got {settings.output!r}."
                )
        if settings.mutation != "neurons" and changes.get("shrink") is not None:
            raise ValueError(f"shrink requires mutation='neurons'; got {settings.mutation!r}.")
        return settings


_HYBRID_PRESETS = {
    "paper": Settings(),
    "tuned": Settings(
        code="gray",
        spread=1.2,
        activation="tanh",
        cxpb=0.1,
        align=True,
        mutation="neurons",
        indpb=0.02,
        p=0.3,
        output="solved",
        steps=40,
        population_size=4,
        generations=500,
    ),
}
# The values that differ under goal="answers". A descent then ends at a solution or at stagnation,
# so it can have more steps, and it benefits from unsaturated neurons.
_ANSWER_PRESETS: dict[str, dict[str, Any]] = {"paper": {}, "tuned": {"steps": 200, "shrink": 0.6}}
_STANDARD_PRESETS = {
    "paper": Settings(steps=0),
    "tuned": Settings(steps=0, code="gray", limit=10.0, indpb=0.01, p=0.95, tie_break=True),
}


def toolbox(
    X: ArrayLike,
    y: ArrayLike | Targets,
    hidden: int = 8,
    *,
    preset: str = "tuned",
    task: Task | None = None,
    loss: str | Loss | None = None,
    sample_weight: ArrayLike | None = None,
    random_state: Seed = None,
    **settings: Any,
) -> Toolbox:
    """Return the hybrid GA: evolution finds the hidden layer, and the fitness trains the outputs.

    Parameters
    ----------
    X : array-like of shape (rows, inputs)
        Unscaled numbers. A decoded network includes their scaling.
    y : array-like of shape (rows,) or (rows, outputs)
        0 and 1 under the paper preset. The tuned preset also accepts numbers and class labels.
    hidden : int
        The number of hidden neurons, at most 2,000.
    preset : {"tuned", "paper"}
    task : {"regression", "classification", "multilabel"}, optional
        By default "multilabel", a sigmoid output per column, if `y` is all 0 and 1, and otherwise
        "regression".
    loss : str or Loss, optional
        For numeric targets: a name in `networks.LOSSES`, or a `Loss`.
    sample_weight : array-like of shape (rows,), optional
    random_state : int, Generator or None
    **settings
        Override the preset's values; see `Settings`.

    Returns
    -------
    Toolbox
        It has the standard aliases, `encode`, `loss`, `finish` and, under the tuned preset,
        `improve`. Its attribute `layout` describes the genome.

    Examples
    --------
    >>> from deap_nn import evolve, problems
    >>> X, y = problems.parity(4)
    >>> ga = toolbox(X, y, hidden=4, random_state=0)
    >>> network = ga.decode(evolve(ga).best)
    >>> bool((network.predict(X).round() == y).all())
    True
    """
    config = _HYBRID_PRESETS[check_choice("preset", preset, PRESETS)].changed(settings)
    if config.spread is not None and config.code != "real" and "limit" not in settings:
        # New weights are near 0, so with few bits, half of them must encode the fraction.
        limit = 2 ** (check_int("bits", config.bits, 1, genome.MAX_BITS) / 2)
        config = replace(config, limit=min(config.limit, limit))
    new_toolbox, X = Toolbox(random_state), as_matrix("X", X)
    layout = _make_layout(config, X.shape[1], check_int("hidden", hidden), 0)
    if task is not None or loss is not None:
        y = Targets.of(y, len(X), task or "regression", sample_weight, loss)
    if config.output == "backprop":
        dataset = BinaryDataset.from_arrays(X, y, hidden, sample_weight)
        counter = _make_backprop_evaluator(dataset, layout, config)
        return _register_evaluator(new_toolbox, counter, config)
    targets = convert_binary_targets(y, len(X), sample_weight)
    targets = targets or Targets.of(y, len(X), "regression", sample_weight)
    rows = None
    if config.max_rows is not None and check_int("max_rows", config.max_rows) < len(X):
        rows = np.sort(new_toolbox.rng.choice(len(X), config.max_rows, replace=False))
    goal = config.goal or ("loss" if targets.loss.numeric else "answers")
    if goal == "answers":
        config = replace(config, **_ANSWER_PRESETS[preset] | settings)
    evaluator = SolvedOutputs(X, targets, layout, goal, config.decay, config.tolerance, rows)
    if check_int("steps", config.steps, 0):
        check_differentiable([as_activation(layout.activation)])
        new_toolbox.register("improve", evaluator.improve, steps=config.steps, toolbox=new_toolbox)
    return _register_evaluator(new_toolbox, evaluator, config)


def standard_toolbox(
    X: ArrayLike | None = None,
    y: ArrayLike | None = None,
    hidden: int | Sequence[int] = 8,
    *,
    fitness: Callable[..., float | Sequence[float]] | None = None,
    n_inputs: int | None = None,
    n_outputs: int = 1,
    maximize: bool | Sequence[bool] = True,
    preset: str = "tuned",
    sample_weight: ArrayLike | None = None,
    random_state: Seed = None,
    **settings: Any,
) -> Toolbox:
    """Return the standard GA: the same operators, every layer in the genome, and no gradient.

    Parameters
    ----------
    X, y : array-like, optional
        Inputs, and targets of 0 and 1. The fitness is the number of correct outputs.
    hidden : int or list of int
        The width of each hidden layer; [] for none.
    fitness : callable, optional
        Replaces `X` and `y`: a function that scores a `Network`, such as a controller's reward. The
        network has `n_inputs` unscaled inputs, `n_outputs` linear outputs and, unless you pass
        `activation`, tanh neurons. If it has a parameter `seed`, it is treated as noisy.
    n_inputs, n_outputs : int
    maximize : bool or list of bool
        Whether a larger `fitness` is better. With a list, `fitness` returns as many objectives,
        and the run records their Pareto front.
    preset, sample_weight, random_state, **settings
        As for `toolbox`.

    Examples
    --------
    >>> from deap_nn import evolve
    >>> def compute_error(network):
    ...     return abs(network.predict([[1.0]])[0, 0] - 3)
    >>> ga = standard_toolbox(
    ...     fitness=compute_error, n_inputs=1, hidden=2, maximize=False, random_state=0
    ... )
    >>> evolve(ga, 20, 100, target=0.01).stop_reason
    'target'
    """
    if "output" in settings:
        raise ValueError(
            "output is a setting of hybrid.toolbox; the standard GA evolves that layer."
        )
    config = _STANDARD_PRESETS[check_choice("preset", preset, PRESETS)].changed(settings)
    new_toolbox = Toolbox(random_state)
    if fitness is None and X is not None and y is not None:
        if maximize is not True:
            raise ValueError("maximize requires fitness; with X and y, the objective is fixed.")
        if n_inputs is not None or n_outputs != 1:
            raise ValueError("n_inputs and n_outputs require fitness; X and y determine both.")
        evaluator = _make_standard_evaluator(X, y, hidden, sample_weight, config)
        return _register_evaluator(new_toolbox, evaluator, config)
    if not callable(fitness) or X is not None or y is not None:
        raise ValueError("Pass either X and y, or fitness (a function of a Network) and n_inputs.")
    arguments = settings | {"sample_weight": sample_weight}
    if unused := [name for name in _DATA_SETTINGS if arguments.get(name) is not None]:
        raise ValueError(f"{unused[0]} requires X and y; it has no effect on a custom fitness.")
    sizes = check_int("n_inputs", n_inputs), hidden, check_int("n_outputs", n_outputs)
    layout = _make_layout(replace(config, activation=settings.get("activation", "tanh")), *sizes)
    directions = [
        "max" if check_choice("maximize", entry, (True, False, 1, 0)) else "min"
        for entry in np.ravel(maximize).tolist()
    ]
    template = Network(layout.architecture(n_outputs), np.zeros(layout.n_weights))
    new_toolbox.register("decode", _decode_network, layout=layout, template=template)
    new_toolbox.register("evaluate", _score_network, toolbox=new_toolbox, fitness=fitness)
    fitness_type = FitnessMin if directions == ["min"] else FitnessMax
    _register_operators(new_toolbox, layout, fitness_type, config, None)
    if len(directions) != 1:
        new_toolbox.set_objectives(*directions)
    if (seed := find_unbound_parameter(fitness, "seed")) and seed.default is seed.empty:
        new_toolbox.defaults = replace(new_toolbox.defaults, noise=Noise())
    return new_toolbox


def _make_standard_evaluator(
    X: ArrayLike, y: ArrayLike, hidden: Any, sample_weight: ArrayLike | None, settings: Settings
) -> CountedAnswers | CountedPredictions:
    X, widths = as_matrix("X", X), _make_layout(settings, 1, hidden, 0).widths
    dataset = BinaryDataset.from_arrays(X, y, widths[0] if widths else 1, sample_weight)
    layout = _make_layout(settings, X.shape[1], hidden, dataset.targets.n_outputs)
    # The kernels of `CountedAnswers`, which `steps` requires, support one sigmoid layer only.
    if len(widths) == 1 and (settings.steps or layout.activation == "sigmoid"):
        return _make_backprop_evaluator(dataset, layout, settings)
    if settings.steps:
        raise ValueError(f"steps requires exactly one hidden layer; got hidden={hidden}.")
    return CountedPredictions(dataset, layout, settings.tolerance, settings.tie_break)


def _decode_network(individual: Individual, layout: Layout, template: Network) -> Network:
    return template.with_weights(layout.weights([individual])[0])


def _score_network(
    individual: Individual, toolbox: Toolbox, fitness: Callable[..., Any], seed: int | None = None
) -> tuple[float, ...]:
    seed_argument = (
        {"seed": seed} if seed is not None and find_unbound_parameter(fitness, "seed") else {}
    )
    score = fitness(toolbox.decode(individual), **seed_argument)
    values, objective_count = np.ravel(score), len(toolbox.objective_weights or [1])
    if len(values) != objective_count or values.dtype.kind not in "biuf":
        raise TypeError(
            f"fitness must return one number per entry of maximize ({objective_count}); "
            f"got {score!r}."
        )
    return tuple(values.astype(float).tolist())


def _make_layout(settings: Settings, n_inputs: int, hidden: Any, n_outputs: int) -> Layout:
    coding = Coding(settings.code, settings.bits, settings.limit)
    return Layout(coding, n_inputs, hidden, n_outputs, settings.spread, settings.activation)


def _make_backprop_evaluator(
    dataset: BinaryDataset, layout: Layout, settings: Settings
) -> CountedAnswers:
    training = settings.steps, settings.rate, settings.signal
    return CountedAnswers(dataset, layout, *training, settings.tolerance, settings.tie_break)


def _register_evaluator(
    toolbox: Toolbox,
    evaluator: CountedAnswers | CountedPredictions | SolvedOutputs,
    settings: Settings,
) -> Toolbox:
    toolbox.register("evaluate", evaluator)
    toolbox.register("decode", evaluator.decode)
    toolbox.register("loss", evaluator.loss)
    if not isinstance(evaluator, CountedPredictions):
        toolbox.register("finish", evaluator.finish)
    target = None if evaluator.fitness is FitnessMin else evaluator.target
    return _register_operators(toolbox, evaluator.layout, evaluator.fitness, settings, target)


def _register_operators(
    toolbox: Toolbox,
    layout: Layout,
    fitness: type[base.Fitness],
    settings: Settings,
    target: float | None,
) -> Toolbox:
    """Register the aliases that create, vary and select individuals, and return `toolbox`."""
    check_budget(settings.population_size, settings.generations, None)
    rng, coding = toolbox.rng, layout.coding
    toolbox.layout = layout
    toolbox.defaults = Defaults(settings.population_size, settings.generations, target)
    toolbox.register("encode", genome.encode_individual, layout=layout, fitness=fitness)
    toolbox.register("individual", genome.create_individual, layout, fitness, rng)
    toolbox.register("population", genome.create_layout_population, toolbox=toolbox)
    if settings.align:
        crossover = partial(operators.cx_per_weight, bits=coding.width, rng=rng)
        toolbox.register("mate", operators.cx_aligned, layout=layout, crossover=crossover)
    else:
        toolbox.register("mate", operators.cx_per_weight, bits=coding.width, rng=rng)
    if settings.mutation == "neurons":
        parameters = {"indpb": settings.indpb, "shrink": settings.shrink}
        toolbox.register("mutate", operators.mut_neuron, layout=layout, rng=rng, **parameters)
    elif coding.code == "real":
        indpb = 1 - (1 - settings.indpb) ** coding.bits
        toolbox.register(
            "mutate", operators.mut_gaussian, sigma=coding.limit / 4, indpb=indpb, rng=rng
        )
    else:
        toolbox.register("mutate", operators.mut_flip_bits, indpb=settings.indpb, rng=rng)
    toolbox.register("select", operators.sel_rank, p=settings.p, rng=rng)
    toolbox.register("vary", operators.vary_pairs, toolbox=toolbox, cxpb=settings.cxpb, rng=rng)
    toolbox.register("survive", operators.survive_selected, toolbox=toolbox)
    return toolbox
