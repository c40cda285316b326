"""Weight encoding, crossover, mutation and selection of the hybrid GA."""

import array
import random
from itertools import pairwise

import numpy as np
import pytest
from deap import tools

from deap_nn import hybrid, problems
from deap_nn.evolution import FitnessMax, Genome
from deap_nn.hybrid import Coding, Layout


class TaggedList(list):
    """A list subclass with an attribute, like the classes of `deap.creator`."""

    tag = None


def make_ranked_individuals(n):
    individuals = [Genome([rank], FitnessMax) for rank in range(n)]
    for individual in individuals:
        individual.fitness.values = (-individual[0],)
    return individuals[::-1]


def test_logic_problems_have_expected_targets():
    assert problems.xor()[1].tolist() == [0, 1, 1, 0]
    X, y = problems.adder(3)
    assert len(np.unique(X, axis=0)) == 64
    np.testing.assert_array_equal(X @ [4, 2, 1, 4, 2, 1], y @ [8, 4, 2, 1])
    X, y = problems.two_spirals()
    np.testing.assert_allclose(X[y == 1], -X[y == 0])
    np.testing.assert_allclose(X[-2], [0, 0.5], atol=1e-12)
    with pytest.raises(ValueError, match="n must be"):
        problems.parity(0)


@pytest.mark.parametrize("code", ["binary", "gray"])
@pytest.mark.parametrize("bits", [1, 5, 16, 32])
def test_encoding_round_trip_error_is_at_most_half_a_step(code, bits):
    coding = Coding(code, bits, 7)
    weights = np.random.default_rng(0).uniform(-9, 9, (3, 40))
    genes = coding.encode(weights)
    assert genes.shape == (3, 40 * bits)
    assert np.abs(coding.decode(genes) - weights.clip(-7, 7)).max() <= coding.step * 0.5001


def test_adjacent_gray_codes_differ_in_one_bit():
    codes = Coding("gray", 6, 1).encode(np.linspace(-1, 1, 64)[:, None])
    assert all((a != b).sum() == 1 for a, b in pairwise(codes))


def test_cx_per_weight_draws_cut_points_for_each_weight():
    a, b = hybrid.cx_per_weight(
        Genome(np.zeros(16_000, np.uint8)),
        Genome(np.ones(16_000, np.uint8)),
        rng=np.random.default_rng(0),
    )
    assert (a.genes + b.genes == 1).all()
    codes = a.genes.reshape(-1, 16).astype(int)
    assert set(np.abs(np.diff(codes)).sum(axis=1)) == {1, 2}
    assert codes[:, 0].mean() == pytest.approx(0.5, abs=0.05)
    assert len(np.unique(codes, axis=0)) > 200


def test_operators_preserve_individual_class_and_follow_random_seed():
    def make_child():
        random.seed(0)
        a, b = TaggedList([0] * 64), TaggedList([1] * 64)
        a.tag = "custom"
        a, b = hybrid.cx_per_weight(a, b)
        return hybrid.mut_flip_bits(a, 0.2)[0]

    child = make_child()
    assert (type(child), child.tag) == (TaggedList, "custom")
    assert child == make_child()
    assert 0 < sum(child) < 64
    assert hybrid.mut_flip_bits(array.array("b", [0, 1]), 1.0)[0].tolist() == [1, 0]


def test_mutation_rate_equals_indpb():
    rng = np.random.default_rng(0)
    bits, real_genome = Genome(np.zeros(50_000, np.uint8)), Genome(np.zeros(50_000))
    assert hybrid.mut_flip_bits(bits, 0.1, rng)[0].genes.mean() == pytest.approx(0.1, rel=0.05)
    mutated = hybrid.mut_gaussian(real_genome, 2.0, 0.1, rng)[0].genes
    assert (mutated != 0).mean() == pytest.approx(0.1, rel=0.05)
    assert mutated[mutated != 0].std() == pytest.approx(2, rel=0.05)


def test_neuron_mutation_replaces_one_neuron():
    toolbox = hybrid.toolbox(*problems.parity(3), hidden=5, random_state=0)
    parent = toolbox.individual()
    (child,) = hybrid.mut_neuron(toolbox.clone(parent), toolbox.layout, rng=toolbox.rng)
    assert (child.genes != parent.genes).reshape(5, -1).any(axis=1).sum() == 1


def test_mut_neuron_with_shrink_scales_other_neurons_by_one_factor():
    toolbox = hybrid.toolbox(*problems.parity(3), hidden=5, code="real", random_state=0)
    parent = toolbox.individual()
    (child,) = hybrid.mut_neuron(toolbox.clone(parent), toolbox.layout, rng=toolbox.rng, shrink=0.6)
    factors = (child.genes / parent.genes).reshape(5, -1)
    common_factors = factors[np.ptp(factors, axis=1) < 1e-12]
    assert len(common_factors) == 4
    assert 0 < common_factors.min() <= common_factors.max() < min(common_factors.min() + 1e-12, 0.6)
    with pytest.raises(ValueError, match="shrink requires mutation='neurons'"):
        hybrid.toolbox(*problems.xor(), preset="paper", shrink=0.5)


def test_deap_operators_conserve_bits():
    random.seed(0)
    toolbox = hybrid.toolbox(*problems.xor(), hidden=2, preset="paper", random_state=0)
    a, b = toolbox.population(n=2)
    total, before = a.genes + b.genes, toolbox.clone(a)
    tools.cxTwoPoint(a, b)
    assert a != before
    np.testing.assert_array_equal(a.genes + b.genes, total)
    np.testing.assert_array_equal(tools.mutFlipBit(toolbox.clone(a), 1)[0].genes, 1 - a.genes)


def test_alignment_inverts_permutation_and_sign_changes():
    layout = Layout(Coding("gray"), 3, 5)
    neurons = layout.random_weights(1, np.random.default_rng(0)).reshape(5, 4)
    shuffled = neurons[[3, 0, 4, 1, 2]] * np.array([[1], [-1], [1], [-1], [1]])
    a, b = (Genome(layout.coding.encode(layer.ravel())) for layer in (neurons, shuffled))
    assert hybrid.align_neurons(a, b, layout)[1] == a


def test_alignment_preserves_predictions_of_standard_genome():
    X, y = problems.adder(2)
    toolbox = hybrid.standard_toolbox(X, y, hidden=6, random_state=0)
    a, b = toolbox.population(n=2)
    before = toolbox.clone(b)
    hybrid.align_neurons(a, b, toolbox.layout)
    assert b != before
    np.testing.assert_allclose(toolbox.decode(b).predict(X), toolbox.decode(before).predict(X))


def test_rank_selection_frequencies_are_geometric():
    drawn = hybrid.sel_rank(make_ranked_individuals(4), 30_000, p=0.5, rng=np.random.default_rng(0))
    frequencies = np.bincount([individual[0] for individual in drawn]) / len(drawn)
    np.testing.assert_allclose(frequencies, np.array([8, 4, 2, 1]) / 15, atol=0.01)


def test_rank_selection_without_replacement_includes_best():
    rng, individuals = np.random.default_rng(0), make_ranked_individuals(4)
    draws = [hybrid.sel_rank(individuals, 2, 0.5, False, rng) for _ in range(4000)]
    assert all(draw[0][0] == 0 for draw in draws)
    frequencies = np.bincount([draw[1][0] for draw in draws]) / len(draws)
    np.testing.assert_allclose(frequencies, np.array([0, 4, 2, 1]) / 7, atol=0.025)


def test_cx_per_weight_rejects_invalid_genome_lengths():
    with pytest.raises(ValueError, match="one length"):
        hybrid.cx_per_weight([0] * 16, [0] * 32)
    with pytest.raises(ValueError, match="multiple of bits=16"):
        hybrid.cx_per_weight([0] * 10, [0] * 10)
