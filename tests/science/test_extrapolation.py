import numpy as np
import pytest

from cinevox_science import EncodingModel, FeatureSet, InputError, load_recording


def fit_with_unused_column(training_scale, **options):
    """Responses follow column 0. Column 1 has `training_scale` in training, and 1 in the test."""
    rng = np.random.default_rng(0)
    arrays = {name: rng.standard_normal((120, 2)) for name in ("train", "test")}
    arrays["train"][:, 1] *= training_scale
    features = FeatureSet(arrays, rate=1)
    train, test = (
        load_recording(
            rows[:, :1] + 0.5 * rng.standard_normal((120, 5)),
            "s1",
            video=name,
            tr=1,
            durations=features.durations,
        )
        for name, rows in arrays.items()
    )
    return EncodingModel(hemodynamics="none", **options).fit(features, train), features, test


def test_column_that_is_nearly_constant_only_in_training_is_rejected():
    model, features, test = fit_with_unused_column(1e-5)
    with pytest.raises(InputError, match=r"of 'test', the features are [\d,]{6,} times as far"):
        model.evaluate(features, test)


@pytest.mark.parametrize(("scale", "scaling"), [(0, "layer"), (0.5, "layer"), (1e-5, "none")])
def test_column_that_is_not_amplified_leaves_the_accuracy(scale, scaling):
    model, features, test = fit_with_unused_column(scale, scaling=scaling)
    assert model.evaluate(features, test).median_r > 0.8
