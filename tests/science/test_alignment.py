import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag, orthogonal_procrustes
from scipy.stats import ortho_group

from cinevox_science.alignment import common_space
from cinevox_science.alignment.partition import partition_voxels
from cinevox_science.alignment.procrustes import fit_hyperalignment, solve_procrustes
from cinevox_science.alignment.sampling import INITIAL_SAMPLE_SIZE, select_candidate
from cinevox_science.geometry.space import LEFT, RIGHT, Space
from cinevox_science.statistics.identification import identify_windows


def pad_columns(responses, column_count):
    return np.pad(responses, ((0, 0), (0, column_count - responses.shape[1])))


@given(st.integers(0, 2**16), st.integers(1, 30), st.integers(1, 30), st.integers(5, 100))
def test_procrustes_matches_scipy(seed, voxel_count, dimension_count, volume_count):
    rng = np.random.default_rng(seed)
    responses = rng.normal(size=(volume_count, voxel_count))
    template = rng.normal(size=(volume_count, dimension_count))
    column_count = max(voxel_count, dimension_count)
    expected, max_objective = orthogonal_procrustes(
        pad_columns(responses, column_count), pad_columns(template, column_count)
    )
    rotation = solve_procrustes(responses, template)
    assert np.sum(responses @ rotation * template) == pytest.approx(max_objective, rel=1e-5)
    np.testing.assert_allclose(np.linalg.svd(rotation, compute_uv=False), 1, atol=1e-4)
    if volume_count > 2 * column_count:
        np.testing.assert_allclose(rotation, expected[:voxel_count, :dimension_count], atol=1e-3)


@given(st.integers(0, 2**16), st.integers(2, 25), st.integers(2, 5), st.sampled_from([60, 400]))
def test_rotations_are_recovered_up_to_common_rotation(
    seed, voxel_count, subject_count, volume_count
):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(volume_count, voxel_count))
    true_rotations = [ortho_group.rvs(voxel_count, random_state=rng) for _ in range(subject_count)]
    fitted_rotations = fit_hyperalignment([signal @ rotation for rotation in true_rotations])
    products = np.matmul(true_rotations, fitted_rotations)
    np.testing.assert_allclose(products, [products[0]] * subject_count, atol=1e-3)


@given(st.integers(0, 2**16), st.integers(2, 4), st.sampled_from([15, 200]))
def test_unconstrained_directions_do_not_depend_on_rounding(seed, subject_count, volume_count):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(volume_count, 10))
    subjects = [signal @ rng.normal(size=(10, 30)) for _ in range(subject_count)]
    time_reversed = [responses[::-1] for responses in subjects]
    np.testing.assert_allclose(
        fit_hyperalignment(subjects), fit_hyperalignment(time_reversed), atol=0.01
    )


def hyperalign_by_svd(subjects, priors):
    """Run the same iteration in float64 with SVDs. The first subject is the largest."""

    def solve(responses, template, prior):
        tie_break = 1e-11 * np.eye(*prior.shape)
        u, _, vt = np.linalg.svd(responses.T @ template / len(template) + prior + tie_break, False)
        return u @ vt

    rotations = [solve(x, subjects[0], prior) for x, prior in zip(subjects, priors, strict=True)]
    terms = [x @ rotation / len(subjects) for x, rotation in zip(subjects, rotations, strict=True)]
    energies = [0]
    while len(energies) == 1 or abs(energies[-1] - energies[-2]) > 1e-4 * energies[-1]:
        for index, (x, prior) in enumerate(zip(subjects, priors, strict=True)):
            rotations[index] = solve(x, sum(terms) - terms[index], prior)
            terms[index] = x @ rotations[index] / len(subjects)
        energies.append(np.sum(sum(terms) ** 2))
    return rotations


@pytest.mark.parametrize("prior_weight", [0, 1e-7, 1, 3, 100])
@pytest.mark.parametrize("voxel_counts", [(30, 30), (30, 22), (30, 25, 28)])
def test_rotations_with_prior_match_svd(prior_weight, voxel_counts):
    rng = np.random.default_rng(0)
    signal, scales = rng.normal(size=(200, 3)), np.ones(30)
    # A weak prior and one nearly constant voxel require the float64 solver.
    scales[0] = 1e-4 if prior_weight == 1e-7 else 1
    subjects = [
        (signal @ rng.normal(size=(3, count)) + rng.normal(size=(200, count))) * scales[:count] / 2
        for count in voxel_counts
    ]
    priors = [prior_weight * np.eye(count, 30) for count in voxel_counts]
    pairs = zip(
        fit_hyperalignment(subjects, priors), hyperalign_by_svd(subjects, priors), strict=True
    )
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("region_count", [1, INITIAL_SAMPLE_SIZE, 360])
def test_sampled_selection_is_close_to_exhaustive_selection(region_count):
    regrets, term_counts = [], []
    for seed in range(100):
        rng = np.random.default_rng(seed)
        signals = rng.exponential(size=region_count) * (rng.random(region_count) < 0.2)
        effects = 0.1 * rng.random(6) * signals[:, None]
        terms = (effects + rng.normal(0, 0.01, effects.shape)) / region_count

        def compute_terms(indices, candidates, terms=terms):
            term_counts.append(len(indices) * len(candidates))
            return terms[np.ix_(indices, candidates)]

        selected = select_candidate(range(6), signals + 0.2, compute_terms)
        regrets.append(terms.sum(0).max() - terms.sum(0)[int(selected)])
    if region_count <= INITIAL_SAMPLE_SIZE:
        assert max(regrets) == 0
    else:
        assert np.mean(regrets) < 2e-4 and max(regrets) < 3e-3
        assert sum(term_counts) < 100 * terms.size / 4


def test_region_order_is_preserved_with_small_and_large_regions(monkeypatch):
    monkeypatch.setattr(common_space, "_MAX_SINGLE_THREADED_SIZE", 10)
    rng = np.random.default_rng(0)
    regions = dict(zip("abcd", np.split(np.arange(50), [20, 25, 42]), strict=True))
    signal, subjects = rng.normal(size=(300, 50)), {}
    for name in ("first", "second", "new"):
        rotations = [
            ortho_group.rvs(len(indices), random_state=rng) for indices in regions.values()
        ]
        training, test = np.split(signal @ block_diag(*rotations), [200])
        subjects[name] = common_space.SubjectResponses(training, test, regions, np.arange(50))
    new_subject = subjects.pop("new")
    space = common_space.fit_common_space(subjects)
    space = common_space.add_subjects(space, subjects, {"new": new_subject})
    assert space.prior_weight == 0 and space.anchor_positions.tolist() == list(range(50))
    aligned = space.transforms["new"].to_common_space(new_subject.test)
    np.testing.assert_allclose(aligned, subjects["first"].test, atol=1e-4)


def test_partitions_do_not_cross_midline():
    partitions = partition_voxels(Space.from_meshes({LEFT: 3, RIGHT: 2}), None, True)
    assert [indices.tolist() for indices in partitions.values()] == [[0, 1, 2], [3, 4]]
    affine = np.array([[-2.0, 0, 0, 3], [0, 2, 0, 0], [0, 0, 2, 0], [0, 0, 0, 1]])
    space = Space("volume", (4, 1, 1), np.arange(4), affine)
    assert partition_voxels(space, None, True)["all left"].tolist() == [2, 3]
    assert len(partition_voxels(space, None, False)) == 1


@given(st.integers(0, 2**16), st.integers(1, 5))
def test_identification_matches_brute_force(seed, window_size):
    rng = np.random.default_rng(seed)
    predicted = rng.normal(size=(25, 8)).astype(np.float32)
    observed = (predicted + 2 * rng.normal(size=(25, 8)) + 1).astype(np.float32)
    starts = [*range(11 - window_size), *range(10, 26 - window_size)]
    windows = (
        [series[start : start + window_size].ravel() for start in starts]
        for series in (observed, predicted)
    )
    expected = np.corrcoef(*windows)[: len(starts), len(starts) :]
    result = identify_windows(observed, predicted, [10, 15], window_size)
    np.testing.assert_allclose(result.similarity, expected, atol=1e-4)
    assert result.scores["accuracy"] == np.mean(expected.argmax(1) == np.arange(len(starts)))
    assert result.scores["chance"] == 1 / len(starts)
