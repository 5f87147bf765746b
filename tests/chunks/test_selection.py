import itertools

import chex
import jax
import numpy as np
import pytest

from jsparse import ChunkLayout, Selection, Selector
from jsparse.chunks.layout import ChunkedLayer
from jsparse.optim.schedules import active_fraction, warmup_cosine

LAYOUT = ChunkLayout(
    (ChunkedLayer("a", "a_bias", 12, 3), ChunkedLayer("b", None, 8, 17), ChunkedLayer("c", None, 4, 9)), 2
)


def choices(selector, scores, allowance):
    """One choice for each row of `scores`."""
    keys = jax.random.split(jax.random.key(0), len(scores))
    return np.asarray(jax.jit(jax.vmap(selector.choose, (0, 0, None)))(scores, keys, allowance))


def test_the_largest_scores_of_the_whole_model_win():
    scores = np.random.default_rng(0).random((50, 12), "float32")
    chex.assert_trees_all_equal(choices(Selector(LAYOUT), scores, 5), scores >= np.sort(scores)[:, -5:-4])


@pytest.mark.parametrize(("policy", "scores"), [("random", np.arange(12.0)), ("predicted_magnitude", np.zeros(12))])
def test_random_choices_and_ties_favour_no_chunk(policy, scores):
    chosen = choices(Selector(LAYOUT, policy), np.tile(scores, (2000, 1)), 3)
    assert (chosen.sum(axis=1) == 3).all()
    chex.assert_trees_all_close(chosen.mean(axis=0), np.full(12, 0.25), atol=0.04)


@pytest.mark.parametrize("allowance", [1, 20, 55])
def test_a_budget_in_weights_is_filled_and_never_passed_but_by_a_single_chunk(allowance):
    chosen = choices(Selector(LAYOUT, "random", "weights"), np.zeros((200, 12)), allowance)
    spent = chosen @ LAYOUT.lines
    assert ((spent <= allowance) | (chosen.sum(axis=1) == 1)).all()
    assert (spent > max(0, allowance - 17)).all()


@pytest.mark.parametrize("budget", ["chunks", "weights"])
def test_capacity_holds_every_legal_selection(budget):
    selector, subsets = Selector(LAYOUT, budget=budget), np.array(list(itertools.product([0, 1], repeat=12)))
    of_a_shard = LAYOUT.lines * (np.arange(12) % 3 > 0)
    for allowance, lines in itertools.product(range(1, selector.costs.sum()), [LAYOUT.lines, of_a_shard]):
        legal = subsets[(subsets @ selector.costs <= allowance) | (subsets.sum(axis=1) == 1)]
        assert (legal @ lines).max() <= selector.capacity(allowance, lines) < (legal @ lines).max() + 17


def test_a_mask_beyond_the_capacity_is_refused_or_cut_and_never_overflows():
    everything = np.ones(12, bool)
    with pytest.raises(ValueError, match="needs a pool of 110 lines"):
        Selection.from_mask(LAYOUT, everything, 45)
    cut = jax.jit(lambda active: Selection.from_mask(LAYOUT, active, 45))(everything)
    assert np.flatnonzero(cut.active).tolist() == list(range(7))


def test_a_pool_of_over_two_billion_numbers_is_addressed_without_overflow():
    layout = ChunkLayout(tuple(ChunkedLayer(f"w{i}", None, 2**15, 2**15) for i in range(4)), 1024)
    selection = Selection.from_mask(layout, np.ones(layout.n_chunks, bool))
    assert int(selection.table[-1, 2]) * 1024 == 3 * 2**30


def test_without_an_anneal_the_fraction_drops_at_the_end_of_the_warm_up():
    assert active_fraction(np.arange(4), target=0.25, warmup=2, anneal=0).tolist() == [1, 1, 0.25, 0.25]


@pytest.mark.parametrize("case", range(4))
def test_the_learning_rate_follows_the_reference(golden, case):
    data = {key.split("/")[1]: value for key, value in golden("train_lm").items() if key.startswith(f"schedule{case}/")}
    steps, ratios = int(data["total_steps"]), {name: float(data[name]) for name in ("warmup_ratio", "min_ratio")}
    got = warmup_cosine(peak=float(data["peak"]), steps=steps, **ratios)(np.arange(steps + 3))
    chex.assert_trees_all_close(got, data["lr"], rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(("ratio", "want"), [(0, [1, 1, 0.75, 0.25]), (1, [0.25, 0.5, 0.75, 1])])
def test_a_warm_up_of_nothing_or_of_the_whole_run_works(ratio, want):
    got = warmup_cosine(peak=1, steps=4, warmup_ratio=ratio, min_ratio=0)(np.arange(4))
    chex.assert_trees_all_close(got, np.array(want), atol=1e-6)


def test_importance_samples_in_proportion_to_the_squared_gradient():
    scores = np.sqrt(np.arange(1.0, 13))
    chosen = choices(Selector(LAYOUT, "importance"), np.tile(scores, (8000, 1)), 1)
    chex.assert_trees_all_close(chosen.mean(axis=0), np.arange(1, 13) / 78, atol=0.012)


@pytest.mark.parametrize("top", [0, 1e-25, 1e30])
def test_importance_starves_no_chunk_whatever_the_scores(top):
    choose, scores = jax.jit(Selector(LAYOUT, "importance").choose), np.float32([top] * 3 + [0] * 9)
    rested, longest = np.zeros(12, "int32"), 0
    for key in jax.random.split(jax.random.key(0), 300):
        rested = np.where(choose(scores, key, 3, rested), 0, rested + 1)
        longest = max(longest, rested.max())
    assert longest < 12 * 4  # Twelve times the wait of taking turns; by weight alone the mean wait is twice that.


def test_a_gradient_that_is_not_finite_leaves_its_score_alone():
    scores = Selector(LAYOUT).observe(np.float32([9, 8, 1]), np.float32([np.nan, np.inf, 441]), np.ones(3, bool))
    chex.assert_trees_all_close(scores, np.float32([9, 8, 2]))


def test_importance_takes_the_chunk_that_has_waited_long():
    rested = np.where(np.arange(12) == 7, 1000, 0)
    selection = Selector(LAYOUT, "importance").select(1.0 * (rested == 0), jax.random.key(0), 0.1, rested=rested)
    assert np.flatnonzero(selection.active).tolist() == [7]


def test_a_capacity_in_chunks_and_a_traced_fraction_are_refused():
    with pytest.raises(ValueError, match="capacity counts the pool's lines"):
        jax.jit(lambda active: Selection.from_mask(LAYOUT, active, 3))(np.arange(12) < 3)
    with pytest.raises(ValueError, match="static_argnames"):
        jax.jit(Selector(LAYOUT).select)(np.zeros(12), jax.random.key(0), 0.5)
