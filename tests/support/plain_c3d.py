"""A plain float32 C3D, and checkpoints of it as three public projects write them."""

import torch
from torch import nn
from torch.nn import functional

MODULE_NAMES = [
    "conv1",
    "conv2",
    "conv3a",
    "conv3b",
    "conv4a",
    "conv4b",
    "conv5a",
    "conv5b",
    "fc6",
    "fc7",
]
CHECKPOINT_KEYS = {
    "DavideA": MODULE_NAMES,
    "jfzhang95": [
        *(f"features.{i}" for i in (0, 3, 6, 8, 11, 13, 16, 18)),
        "classifier.0",
        "classifier.3",
    ],
    "mmaction2": [
        *(f"backbone.{n}.conv" for n in ("conv1a", "conv2a", *MODULE_NAMES[2:8])),
        "backbone.fc6",
        "backbone.fc7",
    ],
}
PREPROCESSORS = {
    "DavideA": lambda rgb: rgb,
    "jfzhang95": lambda rgb: rgb.flip(-1) - torch.tensor([90, 98, 102]),
    "mmaction2": lambda rgb: rgb - torch.tensor([104, 117, 128]),
}


def generate_state(shape):
    """He-initialized weights whose rows are overlapping views of one vector, so that a checkpoint
    takes 1 MB instead of 320."""
    fan_in, row_stride = shape[1:].numel(), 7
    values = torch.randn(shape[0] * row_stride + fan_in)
    # All rows share most of their values, so a nonzero mean would shift a whole layer.
    values = (values - values.mean()) * (2 / fan_in) ** 0.5
    weight = values.as_strided((shape[0], fan_in), (row_stride, 1)).view(shape)
    return {"weight": weight, "bias": 5 * torch.randn(shape[0])}


class PlainC3d(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        channel_counts = [3, 64, 128, 256, 256, 512, 512, 512, 512]
        with torch.device("meta"):
            convolutions = [
                nn.Conv3d(channel_counts[i], channel_counts[i + 1], 3, padding=1) for i in range(8)
            ]
            linear_layers = [nn.Linear(8192, 4096), nn.Linear(4096, 4096)]
        self.layers = nn.ModuleList([*convolutions, *linear_layers])
        self.states = [generate_state(module.weight.shape) for module in self.layers]
        for module, state in zip(self.layers, self.states, strict=True):
            module.load_state_dict({key: w.contiguous() for key, w in state.items()}, assign=True)
        self.pools = {
            0: nn.MaxPool3d((1, 2, 2)),
            **{index: nn.MaxPool3d(2) for index in (1, 3, 5)},
            7: nn.MaxPool3d(2, padding=(0, 1, 1)),
        }

    @torch.no_grad()
    def forward(self, clips):
        """Map preprocessed clips (clip_count, 16, 112, 112, 3) to (clip_count, unit_count)."""
        x, activations = clips.permute(0, 4, 1, 2, 3).contiguous(), []
        for index, module in enumerate(self.layers):
            x = module(x.flatten(1) if index == 8 else x).relu_()
            if index in self.pools:
                x = self.pools[index](x)
                activations.append(
                    functional.avg_pool2d(x.mean(2), max(1, x.shape[-1] // 14)).flatten(1)
                )
            elif index >= 8:
                activations.append(x)
        return activations

    def build_checkpoint(self, layout):
        state = {
            f"{module_name}.{suffix}": tensor
            for module_name, module_state in zip(CHECKPOINT_KEYS[layout], self.states, strict=True)
            for suffix, tensor in module_state.items()
        }
        state["fc8.weight"] = torch.zeros(1).expand(487, 4096)
        return {"meta": {"epoch": 45}, "state_dict": state} if layout == "mmaction2" else state
