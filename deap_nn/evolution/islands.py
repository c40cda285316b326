"""The island model: separate populations with periodic migration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deap import base

from deap_nn.evolution.individuals import Individual
from deap_nn.evolution.run import MAX_POPULATION_SIZE
from deap_nn.support.checks import check_int


@dataclass(frozen=True)
class Islands:
    """The settings of an island model, for `evolve`.

    Attributes
    ----------
    count : int
        Each island has `population_size` individuals.
    interval : int
        The number of generations between migrations.
    migrants : int
        The number of an island's best individuals that replace the next island's worst.
    """

    count: int = 4
    interval: int = 5
    migrants: int = 1

    def __post_init__(self) -> None:
        check_int("islands", self.count, 1, MAX_POPULATION_SIZE)
        check_int("interval", self.interval)
        check_int("migrants", self.migrants, 0)

    def migrate(
        self,
        islands: list[list[Individual]],
        toolbox: base.Toolbox,
        ranked: Callable[[Sequence[Individual]], list[Individual]],
    ) -> None:
        """Exchange individuals in place, through the toolbox's `migrate` if it has one."""
        if hasattr(toolbox, "migrate"):
            toolbox.migrate(islands)
            return
        rankings = list(map(ranked, islands))
        for index, ranking in enumerate(rankings):
            # An island always retains its best individual.
            emigrants = rankings[index - 1][: min(self.migrants, len(ranking) - 1)]
            immigrants = list(map(toolbox.clone, emigrants))
            for immigrant, emigrant in zip(immigrants, emigrants, strict=True):
                # Cloning drops NSGA-II's crowding distance.
                vars(immigrant.fitness).update(vars(emigrant.fitness))
            islands[index] = ranking[: len(ranking) - len(immigrants)] + immigrants
