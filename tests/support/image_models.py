"""Plain transformers and timm loops: references for the features of image models."""

import av
import numpy as np
import timm
import torch
import transformers
from PIL import Image
from torch.nn import functional


def decode_frames(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def load_transformers_reference(name):
    """Return a function from full-size frames to each block's output."""
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, use_kernels=False).eval()
    model = getattr(model, "vision_model", model)

    @torch.inference_mode()
    def compute_outputs(frames):
        inputs = processor(list(frames), return_tensors="pt")
        return model(**inputs, output_hidden_states=True).hidden_states[1:]

    return compute_outputs


def load_timm_reference(name, frame_size):
    """Return a function from full-size frames to each block's output, as a grid."""
    model = timm.create_model(name, pretrained=True, img_size=frame_size).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))

    @torch.inference_mode()
    def compute_outputs(frames):
        size = frame_size, frame_size
        frames = [np.asarray(Image.fromarray(f).resize(size, Image.BICUBIC)) for f in frames]
        images = ((torch.from_numpy(np.stack(frames)) / 255 - mean) / std).permute(0, 3, 1, 2)
        return model.forward_intermediates(images, intermediates_only=True)

    return compute_outputs


def pool_output(output, side, prefix_count=1):
    """Return (frame_count, unit_count): the means over a grid of at most `side` × `side` cells."""
    if output.ndim == 3:
        patches = output[:, prefix_count:].transpose(1, 2)
        output = patches.unflatten(2, (round(patches.shape[2] ** 0.5), -1))
    return functional.adaptive_avg_pool2d(output, min(side, output.shape[2])).flatten(1).numpy()


def compute_error(actual, expected):
    """Return the norm of the difference, relative to that of `expected`."""
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
