"""Costly steps at a realistic size, each beside plain PyTorch or himalaya on the same device."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import batched, islice

import av
import numpy as np
import torch
from torch.nn import functional

import cinevox_science as science
from cinevox_science.arrays import Array
from cinevox_science.compute.device import get_device
from cinevox_science.encoding.reduction import fit_basis
from cinevox_science.formats.gates import read_gates
from cinevox_science.gpu_check.random_models import build_vgg16_features
from cinevox_science.gpu_check.stimuli import InputFiles

_ALPHAS = np.logspace(-2, 5, 15)
_TEST_ROW_COUNT = 100


@dataclass(frozen=True)
class Comparison:
    name: str
    peer_name: str
    run_cinevox: Callable[[], object]
    run_peer: Callable[[], object]


def iter_comparisons(files: InputFiles, size_divisor: int) -> Iterator[Comparison]:
    """Every dimension of an array is divided by `size_divisor`."""
    rng = np.random.default_rng(0)

    def sample_normal(*shape: int) -> Array:
        return rng.standard_normal([size // size_divisor for size in shape], np.float32)

    extract = partial(science.extract_features, files.hd_film, "process-memory", sampling="point")
    yield Comparison(
        "Recurrent features of 720p video",
        "plain PyTorch",
        partial(extract, weights=files.gates),
        partial(_run_plain_recurrence, files),
    )
    features = sample_normal(1440, 200_000)
    yield Comparison(
        f"PCA of {features.shape}",
        "torch.linalg.svd",
        partial(fit_basis, [{"layer": features}]),
        lambda: torch.linalg.svd(torch.as_tensor(features, device=get_device()), False)[2].cpu(),
    )
    for peer_name, volume_count, feature_count, voxel_count in (
        ("ridge.RidgeCV", 4320, 1500, 59_412),
        ("kernel_ridge.KernelRidgeCV", 1440, 6000, 59_412),
        ("ridge.GroupRidgeCV", 3000, 1200, 20_000),
    ):
        x, y = sample_normal(volume_count, feature_count), sample_normal(volume_count, voxel_count)
        y += x @ sample_normal(feature_count, voxel_count) / x.shape[1] ** 0.5
        is_banded = "Group" in peer_name
        bands = [band.shape[1] for band in np.array_split(x, 3, 1)] if is_banded else []
        yield Comparison(
            f"{'Banded ridge' if bands else 'Ridge'} of {x.shape} to {y.shape[1]} voxels",
            f"himalaya.{peer_name}",
            partial(_fit_cinevox, x, y, bands),
            partial(_fit_himalaya, peer_name, x, y, bands),
        )


def _fit_cinevox(x: Array, y: Array, bands: list[int]) -> object:
    model = science.BandedVoxelRidge(bands=bands) if bands else science.VoxelRidge(_ALPHAS)
    return model.fit(x, y).predict(x[:_TEST_ROW_COUNT])


def _fit_himalaya(peer_name: str, x: Array, y: Array, bands: list[int]) -> object:
    backend = "torch_cuda" if get_device().type == "cuda" else "torch"
    import_module("himalaya.backend").set_backend(backend)
    module_name, class_name = peer_name.split(".")
    model_class = getattr(import_module(f"himalaya.{module_name}"), class_name)
    if bands:
        parameters = {"n_iter": 20, "alphas": _ALPHAS, "progress_bar": False}
        groups = np.arange(len(bands)).repeat(bands)
        model = model_class(groups, cv=5, solver_params=parameters, random_state=0)
    else:
        model = model_class(_ALPHAS, cv=5, solver_params={"n_alphas_batch": 5})
    with warnings.catch_warnings(action="ignore"):
        return model.fit(x, y).predict(x[:_TEST_ROW_COUNT]).cpu()


@torch.no_grad()
def _run_plain_recurrence(files: InputFiles) -> None:
    """Eqs. 1 and 2 at 5 of the film's 25 frames a second, with torch's default precision."""
    device, states, rows = get_device(), list[torch.Tensor](), []
    trunk = build_vgg16_features().to(device)
    gates = [torch.tensor(weight, device=device) for weight in read_gates(files.gates).values()]
    with av.open(str(files.hd_film)) as container, torch.backends.cudnn.flags(enabled=True):
        container.streams.video[0].codec_context.thread_type = "AUTO"
        frames = islice(container.decode(video=0), 0, None, 5)
        pixels = (frame.to_ndarray(width=224, height=224, format="rgb24") for frame in frames)
        for batch in batched(pixels, 40):
            output = torch.tensor(np.stack(batch), device=device).permute(0, 3, 1, 2) / 64 - 2
            blocks = []
            for module in trunk:
                output = module(output)
                blocks += [output] * isinstance(module, torch.nn.MaxPool2d)
            for index in range(len(batch)):
                inputs = [block[index : index + 1] for block in blocks[1:]]
                states = states or list(map(torch.zeros_like, inputs))
                for i, weight in enumerate(gates):
                    lower_state = [functional.max_pool2d(states[i - 1], 2)] if i else []
                    gate_input = torch.cat([states[i], *lower_state, inputs[i]], 1)
                    gate = functional.conv2d(gate_input, weight, padding=1).sigmoid()
                    states[i] = (1 - gate) * states[i] + gate * inputs[i]
                if index % 5 == 0:
                    rows.append(torch.cat([state.flatten() for state in states]).half().cpu())
    np.save(files.directory / "plain.npy", torch.stack(rows).numpy())
