"""An alignment's arrays, against its transforms applied by hand to simulated subjects."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse, stats

from cinevox_science import align_subjects, load_recording
from cinevox_science.geometry.regions import Atlas
from cinevox_science.geometry.space import LEFT, Space
from tests.support.simulation import compute_column_correlations

# The subjects' masks differ in content and in order.
POSITIONS = {"a": np.arange(12), "b": np.arange(11)[::-1], "c": np.arange(1, 12)}
SURFACE = Space.from_meshes({LEFT: 12})
ATLAS = Atlas(SURFACE, np.array([0] * 6 + [1] * 5 + [-1]), ["signal", "noise"])


def load_surface_run(responses, subject):
    space = replace(SURFACE, positions=SURFACE.positions[POSITIONS[subject]])
    recording = load_recording(responses, subject, tr=1)
    return replace(recording, space=space, space_description=space.to_description())


def load_transform(alignment, suffix):
    voxels, dimensions, values = alignment.arrays[f"transform_{suffix}"].T
    return sparse.coo_array((values, (voxels.astype(int), dimensions.astype(int)))).toarray()


def test_arrays_equal_transforms_applied_by_hand():
    rng, responses = np.random.default_rng(0), {}
    signal = rng.normal(size=(800, 6))
    for name, positions in POSITIONS.items():
        rotated = np.pad(signal @ stats.ortho_group.rvs(6, random_state=rng), [(0, 0), (0, 6)])
        responses[name] = (100 + rotated + 0.5 * rng.normal(size=rotated.shape))[:, positions]
    training, test = (
        {name: [load_surface_run(array[rows], name)] for name, array in responses.items()}
        for rows in (slice(500), slice(500, None))
    )
    alignment = align_subjects(training, test, atlas=ATLAS, detrend=False)
    arrays, transforms, z_scores = alignment.arrays, {}, {}
    for name, array in responses.items():
        transform = load_transform(alignment, name)
        transforms[name] = np.pad(transform, [(0, array.shape[1] - len(transform)), (0, 0)])
        z_scores[name] = stats.zscore(array[500:])
        for split, values in (("training", stats.zscore(array[:500])), ("test", z_scores[name])):
            expected = values @ transforms[name]
            np.testing.assert_allclose(arrays[f"aligned_{split}_{name}"], expected, atol=1e-4)
    before, after = np.full((2, 3, 12), np.nan)
    for index, (name, positions) in enumerate(POSITIONS.items()):
        aligned, anatomical = 0, np.zeros((300, 12))
        for other in POSITIONS.keys() - {name}:
            aligned += z_scores[other] @ transforms[other] @ transforms[name].T
            anatomical[:, POSITIONS[other]] += z_scores[other]
        mask = positions < 11
        for maps, others in ((after, aligned), (before, anatomical[:, positions])):
            r = compute_column_correlations(z_scores[name][:, mask], others[:, mask])
            maps[index, positions[mask]] = r
    for name, maps in (("before", before), ("after", after)):
        np.testing.assert_allclose(arrays[f"subject_isc_{name}"], maps, atol=1e-4)
        expected = [*np.nanmean(maps[:, :11], 0), np.nan]
        np.testing.assert_allclose(arrays[f"isc_{name}"], expected, atol=1e-4)
    signal_row, noise_row = alignment.regions
    assert signal_row["isc_after"] == pytest.approx(np.nanmean(after[:, :6], 1).mean(), abs=1e-4)
    assert signal_row["isc_after"] > 0.7 > 0.4 > signal_row["isc_before"]
    assert abs(noise_row["isc_after"]) < 0.06


def test_isc_maps_of_noise_are_zero_although_training_responses_agree():
    rng = np.random.default_rng(0)
    subjects = {
        name: [load_recording(rng.normal(size=(200, voxel_count)), name, tr=1, time_axis=0)]
        for name, voxel_count in (("a/b", 140), ("c", 130))
    }
    alignment = align_subjects(subjects)
    arrays = alignment.arrays
    assert alignment.array_suffixes == {"a/b": "0", "c": "1"}
    assert (alignment.space, arrays["isc_after_1"].shape) == (None, (130,))
    assert abs(arrays["isc_after_0"].mean()) < 0.04
    r = compute_column_correlations(arrays["aligned_training_0"], arrays["aligned_training_1"])
    assert r.mean() > 0.6
