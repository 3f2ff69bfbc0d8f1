"""Seeded property tests of the solvers."""

import itertools
from dataclasses import replace

import pytest
import torch

from helpers.models import compute_distance
from mqa_convert.fit.config import MergeConfig
from mqa_convert.fit.solvers.attention_weights import AttentionWeights, RopeLayout
from mqa_convert.fit.solvers.grouping import partition_heads
from mqa_convert.fit.solvers.keys import KeyMerger
from mqa_convert.fit.solvers.norms import Linearization, RmsNorms
from mqa_convert.fit.solvers.values import ValueMerger
from mqa_convert.fit.solvers.whitening import InputBasis, Whitening

pytestmark = pytest.mark.usefixtures("seed")

HEAD_COUNT, SIZE, WIDTH = 3, 8, 20
ONE_GROUP = torch.arange(HEAD_COUNT)[None]
DISTANCES = MergeConfig().relative_distances


@pytest.fixture(params=range(4))
def seed(request):
    torch.manual_seed(request.param)


def create_weights(frequencies, inputs=WIDTH, head_count=HEAD_COUNT):
    rope = RopeLayout(torch.randperm(SIZE).view(2, -1), torch.tensor(frequencies))
    qkv, output = torch.randn(3, head_count * SIZE, inputs), torch.randn(WIDTH, head_count * SIZE)
    return AttentionWeights(*qkv, output, torch.arange(head_count)[:, None], rope)


def build_rotation(rope, distance):
    (real, imaginary), angle = rope.channels, rope.inverse_frequencies * distance
    matrix = torch.zeros(2 * len(real), 2 * len(real))
    matrix[real, real] = matrix[imaginary, imaginary] = angle.cos()
    matrix[imaginary, real], matrix[real, imaginary] = angle.sin(), -angle.sin()
    return matrix


def compute_score_forms(query, key, rope, distances):
    """Return [distances, heads, inputs, inputs], such that a score is x @ form @ y."""
    query, key = (matrix.view(-1, rope.channels.numel(), WIDTH) for matrix in (query, key))
    return torch.stack([(build_rotation(rope, distance) @ query).mT @ key for distance in distances])


def merge_keys(weights, iteration_count, groups=ONE_GROUP):
    return KeyMerger(weights, torch.ones(weights.kv_heads)).merge(groups, weights.rope, DISTANCES, iteration_count)


def test_rope_layout_is_recovered_from_its_rotation_matrix():
    rope = create_weights([1.0, 1e-5, 0.0, 0.0]).rope
    recovered = RopeLayout.from_rotation_matrix(build_rotation(rope, 1))
    torch.testing.assert_close(build_rotation(recovered, 1000), build_rotation(rope, 1000), atol=1e-3, rtol=0)


def test_non_rotary_keys_reach_the_optimal_low_rank_error():
    weights = create_weights([0.0] * 4)
    expected = compute_score_forms(weights.query, weights.key, weights.rope, [0])
    actual = compute_score_forms(*merge_keys(weights, 200), weights.rope, [0])
    optimum = torch.linalg.svdvals(expected.flatten(0, 2))[SIZE:].norm()
    assert float((actual - expected).norm()) == pytest.approx(float(optimum), rel=0.01)


def test_mixing_frequencies_reduces_the_score_error():
    weights, distances = create_weights([1.0, 0.02, 0.004, 0.001]), [1, 2, 5, 11, 30, 70, 200, 500, 2000]
    expected = compute_score_forms(weights.query, weights.key, weights.rope, distances)
    unmixed, mixed = (
        (compute_score_forms(*merge_keys(weights, count), weights.rope, distances) - expected).norm()
        for count in (0, 20)
    )
    assert mixed < unmixed < expected.norm()


def test_values_reach_the_optimal_weighted_low_rank_error():
    weights, importance = create_weights([0.0] * 4), torch.rand(HEAD_COUNT) + 0.1
    merger = ValueMerger(weights, importance)
    value, output, _ = merger.merge(ONE_GROUP, SIZE)
    scale = importance.sqrt()[:, None, None]
    expected = (
        scale * weights.output.view(WIDTH, HEAD_COUNT, SIZE).transpose(0, 1) @ weights.value.view(-1, SIZE, WIDTH)
    )
    error = (scale * output.view(WIDTH, HEAD_COUNT, SIZE).transpose(0, 1) @ value - expected).norm()
    assert float(error) == pytest.approx(float(torch.linalg.svdvals(expected.flatten(0, 1))[SIZE:].norm()), rel=1e-3)
    assert float(merger.compute_merge_cost(ONE_GROUP)) == pytest.approx(float(error / expected.norm()) ** 2, rel=1e-3)


def test_batched_groups_equal_separate_merges():
    weights, groups = create_weights([1.0, 0.02, 0.004, 0.0], head_count=6), torch.randperm(6).view(2, 3)
    separate_keys = zip(*(merge_keys(weights, 5, group[None]) for group in groups), strict=True)
    torch.testing.assert_close(merge_keys(weights, 5, groups), tuple(map(torch.cat, separate_keys)), atol=1e-3, rtol=0)
    merger = ValueMerger(weights, torch.ones(6))
    values, outputs, _ = zip(*(merger.merge(group[None], SIZE) for group in groups), strict=True)
    torch.testing.assert_close(
        merger.merge(groups, SIZE)[:2], (torch.cat(values), torch.cat(outputs, 1)), atol=1e-3, rtol=0
    )


def test_partition_of_six_heads_is_optimal():
    cost = torch.rand(6, 6).triu(1)
    cost = cost + cost.T

    def sum_cost(groups):
        return sum(float(cost[group][:, group].sum()) for group in groups)

    optimum = min(sum_cost(torch.tensor(order).view(2, 3)) for order in itertools.permutations(range(6)))
    assert sum_cost(partition_heads(cost, 2)) == pytest.approx(optimum)


def test_whitening_preserves_the_function_and_is_invertible():
    weights, inputs = create_weights([0.0] * 4, WIDTH + 1), torch.randn(200, WIDTH) * torch.rand(WIDTH) + 2
    query_basis, key_basis = (InputBasis(samples.split(64), True, 0.1, "") for samples in (inputs.square(), inputs))
    whitening = Whitening(query_basis, key_basis, torch.rand(WIDTH).diag(), 0.1, torch.float32)
    whitened = whitening.whiten_weights(weights)
    actual = key_basis.whiten_inputs(inputs) @ whitened.key[:, :-1].T + whitened.key[:, -1]
    torch.testing.assert_close(actual, inputs @ weights.key[:, :-1].T + weights.key[:, -1], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(whitening.unwhiten_weights(whitened).matrices, weights.matrices, atol=1e-3, rtol=1e-3)


def test_twice_the_width_holds_two_non_rotary_heads_exactly():
    weights, groups = create_weights([0.0] * 4, head_count=2), torch.arange(2)[None]
    rope = RopeLayout(torch.arange(2 * SIZE).view(2, -1), torch.zeros(SIZE))
    merged = KeyMerger(weights, torch.ones(2)).merge(groups, rope, DISTANCES, 20)
    expected = compute_score_forms(weights.query, weights.key, weights.rope, [0])
    assert compute_distance(compute_score_forms(*merged, rope, [0]), expected) < 5e-3
    value, output, _ = ValueMerger(weights, torch.ones(2)).merge(groups, 2 * SIZE)
    assert compute_distance(output[:, : 2 * SIZE] @ value, weights.output[:, :SIZE] @ weights.value[:SIZE]) < 1e-3


def compute_normalized_scores(weights, gains, inputs):
    """Return [heads, tokens, tokens] at distance 0. With no `gains`, the norms have no weights."""
    parts = []
    for matrix, gain in zip((weights.query, weights.key), gains or [torch.ones(SIZE)] * 2, strict=True):
        rows = torch.nn.functional.rms_norm((inputs @ matrix.T).unflatten(1, (-1, len(gain))), gain.shape, gain)
        parts.append(rows.view(len(inputs), -1, SIZE).transpose(0, 1))
    return parts[0] @ parts[1].mT


@pytest.mark.parametrize("gain_size", [0, SIZE, HEAD_COUNT * SIZE], ids=["weightless", "shared", "all heads"])
def test_a_merge_under_norms_recovers_keys_that_differ_by_a_rotation(gain_size):
    """Averaging such keys cancels them. The inputs have a large mean, as those of a trained model do."""
    weights, inputs = create_weights([1.0, 0.3, 0.1, 0.03]), torch.randn(256, WIDTH) + 2 * torch.randn(WIDTH)
    rope, phases = (
        weights.rope,
        torch.polar(torch.ones(HEAD_COUNT, SIZE // 2, 1), 6.3 * torch.rand(HEAD_COUNT, SIZE // 2, 1)),
    )
    sizes = 1 + 3 * torch.rand(HEAD_COUNT, 1, 1) * (gain_size <= SIZE)
    weights = replace(weights, key=rope.to_real(rope.to_complex(weights.key)[:1] * phases * sizes))
    pair_gains = [
        torch.complex(*(0.5 + torch.rand(SIZE // 2, 1)).expand(2, -1, -1)) for _ in range(2 * bool(gain_size))
    ]
    gains = [rope.to_real(gain[None])[:, 0].repeat(gain_size // SIZE) for gain in pair_gains]
    linearization = Linearization(weights, RmsNorms(gains, False), inputs)
    query, key = merge_keys(linearization.weights, 20)
    merged = replace(weights, query=query, key=key, groups=ONE_GROUP)
    restored = linearization.restore_norms(merged, MergeConfig().norm_step_count)
    expected = compute_normalized_scores(weights, gains, inputs)
    assert compute_distance(compute_normalized_scores(restored, restored.norm_gains, inputs), expected) < 0.1
