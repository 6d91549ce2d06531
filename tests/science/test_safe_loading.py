"""Checkpoints as training scripts save them, in PyTorch's zip and legacy formats."""

import argparse
import pickle

import numpy as np
import pytest
import torch

from cinevox_science import InputError
from cinevox_science.features.networks.safe_loading import convert_to_tensor, load_checkpoint

parametrize_format = pytest.mark.parametrize("is_zip", [True, False])


def save_checkpoint(path, content, is_zip):
    torch.save(content, path, _use_new_zipfile_serialization=is_zip)
    return path


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@parametrize_format
def test_tensors_load_from_checkpoint_with_numpy_metadata(tmp_path, is_zip):
    base_tensor = torch.arange(24.0).view(4, 6)
    tensors = {
        **torch.nn.Sequential(*(torch.nn.BatchNorm1d(2) for _ in range(30))).state_dict(),
        "base": base_tensor,
        "view": base_tensor.T[1:],
        **{str(dtype): base_tensor.to(dtype) for dtype in (torch.half, torch.double, torch.bool)},
    }
    metadata = {
        "accuracy": np.float64(0.8),
        "epoch": np.int64(3),
        "history": [np.arange(3), np.array(["walk", "run"]), np.array([{}]), np.empty(0)],
        "random_state": np.random.RandomState(0).get_state(),
        "arguments": argparse.Namespace(rate=np.float32(0.1)),
    }
    path = save_checkpoint(tmp_path / "a.pth", {"meta": metadata, "state_dict": tensors}, is_zip)
    torch.testing.assert_close(load_checkpoint(path)["state_dict"], tensors, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_numpy_weights_convert_to_tensors(tmp_path, dtype, order):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype, order)
    path = save_checkpoint(tmp_path / "a.pth", [array, array.astype(object)], True)
    weight, objects = load_checkpoint(path)
    assert convert_to_tensor(weight).tolist() == array.tolist()
    assert convert_to_tensor(objects) is None


def test_numpy_1_objects_pickled_by_python_2_are_skipped(tmp_path):
    accuracy = np.float64(0.8)
    path = save_checkpoint(tmp_path / "a.pth", [accuracy, "marker", torch.ones(2)], False)
    content = path.read_bytes()
    for current_bytes, legacy_bytes in [
        (b"numpy._core", b"numpy.core"),
        (pickle.BINUNICODE + b"\6\0\0\0marker", pickle.SHORT_BINSTRING + b"\2\xe9\xff"),
    ]:
        assert current_bytes in content
        content = content.replace(current_bytes, legacy_bytes)
    path.write_bytes(content)
    assert load_checkpoint(path)[2].tolist() == [1, 1]


@parametrize_format
def test_pickled_callable_is_rejected_without_execution(tmp_path, is_zip):
    payload = FileCreator(tmp_path / "created")
    for content in (payload, np.array([payload])):
        with pytest.raises(InputError, match=r"requires _?io\.open"):
            load_checkpoint(save_checkpoint(tmp_path / "a.pth", {"meta": content}, is_zip))
    assert not payload.path.exists()


@parametrize_format
def test_truncation_is_rejected(tmp_path, is_zip):
    path = save_checkpoint(tmp_path / "a.pth", {"weight": torch.ones(100)}, is_zip)
    content = path.read_bytes()
    for length in range(1, len(content) - 30, 37):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated"):
            load_checkpoint(path)
