"""Export, import and designs of the models that a release stored."""

import numpy as np
import pytest

from cinevox_science import EncodingModel
from tests.support.manual import read_code_blocks


@pytest.mark.long
def test_every_stored_model_is_exported_and_reproduced_by_hand(release, tmp_path):
    client, namespace = release.harness.client, {"np": np}
    exec(next(code for code in read_code_blocks("sharing.md") if code.startswith("def")), namespace)
    video = release.inputs / next(
        b["video"] for r, b in release.new_requests.values() if r == "/predict"
    )
    for item in (item for item in release.items["results"] if item["kind"] == "model"):
        model = client.result(item["id"])
        path = model.export(tmp_path / "model.safetensors")
        expected, actual = (
            client.predict(model=m, video=video).array("prediction")
            for m in (model, client.import_model(path))
        )
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        loaded = EncodingModel.load(path)
        offline = loaded.predict(loaded.extract_features(video)).prediction
        np.testing.assert_allclose(offline, expected, atol=1e-3)
        fit = client.design(model=model)
        names = ("design", "responses", "band", "penalties", "mixture")
        weights, design = namespace["solve_mixture"](*map(fit.array, names)), fit.array("design")
        np.testing.assert_allclose(design @ weights, design @ fit.array("weights"), atol=1e-3)
