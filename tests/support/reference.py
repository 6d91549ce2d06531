"""Plain float32 implementations that share no code with the product."""

import av
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional
from torchvision import transforms
from torchvision.models import vgg

LAYERS = ("block2", "block3", "block4", "block5")
_UNSPECIFIED_COLORSPACE = 2
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load_reference_vgg16():
    features = vgg.make_layers(vgg.cfgs["D"])
    weights = load_file(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors"))
    features.load_state_dict({key: weights[f"features.{key}"] for key in features.state_dict()})
    return features.eval()


def convert_to_image(frame, frame_size):
    """Reduce YUV frames with FFmpeg's `scale` filter, and resize others with Pillow.

    Players interpret untagged HD video as BT.709, whereas FFmpeg assumes BT.601.
    """
    is_untagged_hd = frame.colorspace == _UNSPECIFIED_COLORSPACE and frame.height > 576
    if frame.format.is_rgb or frame.width * frame.height <= frame_size**2:
        return transforms.Resize((frame_size, frame_size))(frame.to_image())
    options = "flags=bilinear+full_chroma_int+accurate_rnd+bitexact"
    options += ":in_color_matrix=bt709" * is_untagged_hd
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(frame),
        graph.add("scale", f"{frame_size}:{frame_size}:{options}"),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    graph.vpush(frame)
    return graph.vpull().to_image()


def decode_reference_frames(path, rate, frame_size, frame_count, is_normalized=True):
    """Return (frame_count, 3, frame_size, frame_size), by a linear search over the timestamps.

    The scale is 0–255 unless `is_normalized`.
    """
    with av.open(str(path)) as container:
        timestamps = [frame.pts * frame.time_base for frame in container.decode(video=0)]
    frame_indices = [
        max(i for i, time in enumerate(timestamps) if (time - timestamps[0]) * rate <= sample_index)
        for sample_index in range(frame_count)
    ]
    preprocess = transforms.Compose(
        [
            transforms.ToTensor(),
            transforms.Normalize(*(IMAGENET if is_normalized else (0, 1 / 255))),
        ]
    )
    with av.open(str(path)) as container:
        frames = {
            index: preprocess(convert_to_image(frame, frame_size))
            for index, frame in enumerate(container.decode(video=0))
            if index in frame_indices
        }
    return torch.stack([frames[index] for index in frame_indices])


@torch.no_grad()
def iter_reference_blocks(trunk, frames, batch_size=4):
    """Yield each frame's pooled outputs of blocks 2 to 5."""
    for x in frames.split(batch_size):
        pooled_outputs = []
        for module in trunk:
            x = module(x)
            if isinstance(module, torch.nn.MaxPool2d):
                pooled_outputs.append(x)
        for i in range(len(x)):
            yield [block[i : i + 1] for block in pooled_outputs[1:]]


def compute_reference_step(states, phi, weights, factors=(1, 1, 1, 1)):
    """Apply Eqs. 1–2 as published, and return the new states and the gates. `factors` scale each
    layer where it enters a gate."""
    states, gates = list(states or [torch.zeros_like(block) for block in phi]), []
    for i, weight in enumerate(weights):
        lower_state = [functional.max_pool2d(states[i - 1], 2) * factors[i - 1]] if i else []
        inputs = torch.cat([states[i] * factors[i], *lower_state, phi[i] * factors[i]], 1)
        gate = functional.conv2d(inputs, weight, padding=1)
        gates.append(torch.sigmoid(gate))
        states[i] = (1 - gates[i]) * states[i] + gates[i] * phi[i]
    return states, gates


@torch.no_grad()
def iter_reference_states(blocks, weights):
    """Yield each frame's states and gates."""
    states = None
    for phi in blocks:
        states, gates = compute_reference_step(
            states, phi, [torch.as_tensor(weights[layer]) for layer in LAYERS]
        )
        yield states, gates


def convert_to_rows(frames):
    """Convert per-frame lists of activations to {layer: (frame_count, unit_count)}."""
    layers = zip(*frames, strict=True)
    return {
        name: torch.cat(tensors).flatten(1).numpy()
        for name, tensors in zip(LAYERS, layers, strict=True)
    }
