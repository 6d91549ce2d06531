"""A transformer that is truncated to the requested blocks and runs in the requested precision."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from cinevox_science.compute.device import get_convolution_dtype, get_device, get_fast_dtype
from cinevox_science.errors import InputError
from cinevox_science.features.extractor import ExtractorProvenance
from cinevox_science.features.transformers.hub import Repository
from cinevox_science.features.transformers.outputs import OutputRecorder


def build_config(repository: Repository) -> Any:
    """Return the model's configuration, including the defaults that config.json omits."""
    model_type = repository.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{repository.id} has model_type={model_type!r}, which transformers does not implement."
        )
    return transformers.CONFIG_MAPPING[model_type].from_dict(dict(repository.config))


def get_block_names(block_count: int) -> tuple[str, ...]:
    return tuple(f"block{number}" for number in range(1, block_count + 1))


def truncate_blocks(model: nn.Module, block_count: int, layers: Sequence[str]) -> nn.ModuleList:
    """Delete the blocks of `model` after the deepest of `layers`, and return the remaining ones."""
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == block_count]
    if not lists:
        raise InputError(f"{type(model).__name__} has no list of {block_count} blocks.")
    blocks = max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))
    del blocks[max(map(get_block_names(block_count).index, layers)) + 1 :]
    return blocks


def select_fast_dtype(tolerates_bfloat16: bool) -> torch.dtype:
    """Return the fastest dtype that keeps a model's features within 2% of those in float32.

    bfloat16 changes rows of wav2vec 2.0 by up to 15%, and of V-JEPA 2 by 3%. float16 has an eighth
    of its rounding error and is as fast on a GPU, but not on a CPU.
    """
    if get_device().type == "cuda":
        return torch.float16
    return get_fast_dtype() if tolerates_bfloat16 else torch.float32


class BlockRunner:
    """Returns `transform` of the output of each of `layers`, before any final normalization.

    Unless `precision` is float32, matrix products run in `fast_dtype`, by default the device's. The
    residual stream remains in float32.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: nn.ModuleList,
        layers: Sequence[str],
        precision: str,
        transform: Callable[[Tensor], Tensor] = lambda output: output,
        fast_dtype: torch.dtype | None = None,
    ) -> None:
        self._model, self._dtype = model, get_convolution_dtype(precision)
        if fast_dtype and precision != "float32":
            self._dtype = fast_dtype
        blocks_by_name = dict(zip(get_block_names(len(blocks)), blocks, strict=True))
        self._recorder = OutputRecorder([blocks_by_name[layer] for layer in layers], transform)
        blocks[0].register_forward_pre_hook(_convert_input_to_float32)
        for name, module in list(blocks.named_modules()):
            if isinstance(module, nn.Linear | Conv1D):
                module.to(self._dtype)  # Autocast would convert frozen weights in every call.
            elif isinstance(module, NewGELUActivation):
                blocks.set_submodule(name, nn.GELU("tanh"))  # The same function in one kernel.

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        is_reduced = self._dtype != torch.float32
        with torch.no_grad(), torch.autocast(get_device().type, self._dtype, is_reduced):
            return self._recorder.run(self._model, *args, **kwargs)

    def get_provenance(self, repository: Repository) -> ExtractorProvenance:
        return ExtractorProvenance(repository.variant, (str(self._dtype).removeprefix("torch."),))


def _convert_input_to_float32(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].float(), *args[1:]) if args else args
