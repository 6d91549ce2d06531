"""Plain transformers loops for video, speech and language models. They share no code with Cinevox.

Each returns {layer: (row_count, unit_count)}. `layers` are names such as `block3`.
"""

import math
from collections import defaultdict

import av
import numpy as np
import torch
import transformers
from torch.nn import functional


def compute_relative_error(actual, expected):
    """Return the largest relative error of any row, over all layers."""
    errors = []
    for layer, rows in expected.items():
        assert actual[layer].shape == rows.shape
        distances = np.linalg.norm(np.asarray(actual[layer], np.float64) - rows, axis=1)
        errors.append(np.max(distances / np.maximum(np.linalg.norm(rows, axis=1), 1e-9)))
    return max(errors)


def load_plain_model(repository):
    """Load the model so that its last hidden state is a block's output, like the others."""
    model = transformers.AutoModel.from_pretrained(repository)
    for name in ("ln_f", "norm", "final_layer_norm"):
        if hasattr(model, name):
            setattr(model, name, torch.nn.Identity())
    if model.config.model_type == "whisper":
        model.encoder.layer_norm = torch.nn.Identity()
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def select_layers(output, layers):
    return {layer: output.hidden_states[int(layer.removeprefix("block"))] for layer in layers}


def stack_rows(rows):
    return {layer: torch.stack([row[layer] for row in rows]).cpu().numpy() for layer in rows[0]}


def decode_frames(path, rate):
    """Return the frames displayed at (index + 0.5) / rate, for a constant frame rate."""
    frames = []
    with av.open(str(path)) as container:
        frame_rate = container.streams.video[0].average_rate
        for index, frame in enumerate(container.decode(video=0)):
            while (2 * len(frames) + 1) * frame_rate < 2 * rate * (index + 1):
                frames.append(frame.to_ndarray(format="rgb24"))
    return frames


@torch.no_grad()
def run_video_loop(repository, path, layers, rate, grid_size=4, start_row=0):
    """`rate` is in frames per second. A `grid_size` of 0 selects X-CLIP's class tokens."""
    model, frames, rows = load_plain_model(repository), decode_frames(path, rate), []
    model_type = model.config.model_type
    if model_type == "xclip":
        model = model.vision_model
        processor = transformers.AutoImageProcessor.from_pretrained(repository)
    else:
        processor = transformers.AutoVideoProcessor.from_pretrained(repository)
    frame_count = model.config.num_frames
    step_count = frame_count // (1 if model_type in ("xclip", "timesformer") else 2)
    for second in range(start_row, len(frames) // rate):
        window = [np.full_like(frames[0], 128)] * frame_count + frames[: (second + 1) * rate]
        (pixels,) = processor(window[-frame_count:], return_tensors="pt").values()
        pixels = pixels[0] if model_type == "xclip" else pixels
        options = {"skip_predictor": True} if model_type == "vjepa2" else {}
        output = model(pixels.to(model.device), output_hidden_states=True, **options)
        rows.append({})
        for layer, tokens in select_layers(output, layers).items():
            if not grid_size:
                rows[-1][layer] = tokens[-rate:, 0].mean(0)
                continue
            tokens = tokens if model_type in ("vjepa2", "videomae") else tokens[:, 1:]
            channel_count = tokens.shape[-1]
            side = math.isqrt(tokens.numel() // channel_count // step_count)
            if model_type == "timesformer":
                grid = tokens.reshape(side, side, step_count, channel_count).permute(2, 3, 0, 1)
            else:
                grid = tokens.reshape(step_count, side, side, channel_count).permute(0, 3, 1, 2)
            recent_mean = grid[-(step_count * rate // frame_count) :].mean(0)
            rows[-1][layer] = functional.adaptive_avg_pool2d(recent_mean, grid_size).flatten()
    return stack_rows(rows)


@torch.no_grad()
def run_speech_loop(repository, samples, layers, reduce=torch.mean):
    """`samples` are mono at 16 kHz, and the models have 50 tokens per second."""
    model, rows = load_plain_model(repository), []
    processor = transformers.AutoFeatureExtractor.from_pretrained(repository)
    window_size = 199 * 320 + 400
    if model.config.model_type == "whisper":
        model, window_size = model.encoder, processor.n_samples
    for start in range(0, len(samples), 16_000):
        second = samples[start : start + 16_000]
        padded = np.pad(samples[: start + 16_000], (window_size, 16_000 - len(second)))
        inputs = processor(padded[-window_size:], sampling_rate=16_000, return_tensors="pt")
        output = model(inputs[model.main_input_name].to(model.device), output_hidden_states=True)
        token_count = math.ceil(len(second) / 320)
        states = select_layers(output, layers).items()
        rows.append({layer: reduce(tokens[0, -50:][:token_count], 0) for layer, tokens in states})
    return stack_rows(rows)


@torch.no_grad()
def run_transcript_loop(repository, words, row_count, layers, reduce=torch.sum, per_token=False):
    """Run one forward pass per window of tokens or, with `per_token`, one that ends at each token.

    A window starts at the largest multiple of its stride that leaves half a window of context.
    """
    model = load_plain_model(repository)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    half_size = model.config.max_position_embeddings // 2
    token_ids, word_indices = [], []
    for index, word in enumerate(words):
        ids = tokenizer.encode(" " * bool(index) + word.text, split_special_tokens=True)
        token_ids += ids
        word_indices += [index] * len(ids)
    word_states, previous_range = defaultdict(list), None
    for position, word_index in enumerate(word_indices):
        start = max(0, position - half_size) // (half_size - 1) * (half_size - 1)
        stop = position + 1 if per_token else start + 2 * half_size - 1
        if (start, stop) != previous_range:
            ids = torch.tensor([[tokenizer.bos_token_id, *token_ids[start:stop]]])
            output = model(ids.to(model.device), output_hidden_states=True)
            states = torch.cat(list(select_layers(output, layers).values()))
            previous_range = start, stop
        word_states[word_index].append(states[:, position - start + 1])
    row_states = defaultdict(list)
    for index, word in enumerate(words):
        row = min(math.floor(word.onset + word.duration / 2), row_count - 1)
        row_states[row].append(torch.stack(word_states[index]).mean(0))
    rows = [row_states[row] or [torch.zeros_like(states[:, 0])] for row in range(row_count)]
    return stack_rows([dict(zip(layers, reduce(torch.stack(r), 0), strict=True)) for r in rows])
