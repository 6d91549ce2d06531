"""The thread pools, which the other tests bypass because they run with one thread."""

import threading
import warnings

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import Ridge

from cinevox_science import EncodingModel, VoxelRidge, arrays, cross_validate
from cinevox_science.alignment.common_space import SubjectResponses, fit_common_space
from cinevox_science.compute.threads import map_in_threads, prefetch_items
from cinevox_science.maps.gate_statistics import GateStatistics
from tests.support.folds import SimulatedFilms


@pytest.mark.parametrize(
    ("iterate", "max_pending_count"),
    [(lambda items: prefetch_items(items, 2), 2), (lambda items: map_in_threads(abs, items), 3)],
    ids=["prefetch_items", "map_in_threads"],
)
def test_look_ahead_is_ordered_and_bounded(run_with_threads, iterate, max_pending_count):
    produced_items, consumed_items = [], []

    def produce_items():
        for item in range(20):
            produced_items.append(item)
            yield item

    for item in run_with_threads(3, lambda: iterate(produce_items())):
        consumed_items.append(item)
        assert len(produced_items) - len(consumed_items) <= max_pending_count
    assert consumed_items == list(range(20))


def test_prefetching_runs_in_another_thread_and_propagates_errors():
    def produce_items():
        yield threading.get_ident()
        raise ValueError("decoding failed")

    items = prefetch_items(produce_items())
    assert next(items) != threading.get_ident()
    with pytest.raises(ValueError, match="decoding failed"):
        next(items)


def test_parallel_ridge_blocks_match_sklearn(run_with_threads, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_ELEMENT_COUNT", 1)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40, 60)), rng.normal(size=(40, 1100))
    model = run_with_threads(3, lambda: VoxelRidge([1, 30, 1000]).fit(x, y))
    expected = Ridge(model.alpha_, fit_intercept=False).fit(x, y).coef_
    np.testing.assert_allclose(model.coef_, expected, atol=1e-4)


def test_parallel_alignment_matches_single_thread(run_with_threads):
    rng = np.random.default_rng(0)
    regions = dict(zip("abcde", np.split(np.arange(60), [25, 28, 40, 45]), strict=True))
    subjects = {
        name: SubjectResponses(*rng.normal(size=(2, 120, 60)), regions, np.arange(60))
        for name in "xy"
    }
    spaces = [run_with_threads(count, lambda: fit_common_space(subjects)) for count in (1, 3)]
    np.testing.assert_allclose(
        *(space.transforms["y"].to_common_space(subjects["y"].test) for space in spaces),
        atol=1e-4,
    )


def test_parallel_gate_statistics_match_single_thread(run_with_threads):
    logits = torch.randn(500, 3100, generator=torch.Generator().manual_seed(0)) - 3

    def compute_statistics():
        statistics = GateStatistics(3100, 30)
        statistics.add_video(logits)
        return np.vstack(
            [statistics.compute_accumulation(slice(None)), statistics.compute_exponent(slice(None))]
        )

    np.testing.assert_allclose(
        run_with_threads(3, compute_statistics), run_with_threads(1, compute_statistics), atol=1e-4
    )


def test_parallel_cross_validation_matches_scipy_and_single_thread(run_with_threads):
    """700 voxels are scored in several parts. The HRF's peak is searched."""
    films, filters = SimulatedFilms(0, video_count=2), list(warnings.filters)
    runs = films.simulate_runs(700, films.draw_signals(700) * np.linspace(0, 1, 700))
    single, parallel = (
        run_with_threads(count, lambda: cross_validate(EncodingModel(), films.features, runs))
        for count in (1, 3)
    )
    assert parallel.fold_hrf_peaks == single.fold_hrf_peaks
    np.testing.assert_allclose(parallel.p, single.p, rtol=0.01)
    expected = stats.pearsonr(parallel.prediction[:100, :], parallel.measured[:100, :]).statistic
    np.testing.assert_allclose(parallel.run_r[0], expected, atol=1e-5)
    assert not any(f[:3] == ("ignore", None, Warning) for f in warnings.filters if f not in filters)
