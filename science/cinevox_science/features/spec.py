"""The properties of a feature space that are known without loading its extractor."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from cinevox_science.errors import InputError
from cinevox_science.formats.gates import LAYERS

FRAME_SIZES = tuple(range(32, 449, 32))
DEFAULT_FRAME_SIZE = 224
# In seconds. Zero is the unsmoothed copy.
SMOOTHING_TIME_CONSTANTS = (0.0, 1.0, 2.0, 4.0, 8.0, 16.0)
Sampling = Literal["mean", "point"]
Modality = Literal["picture", "sound", "words"]
SPATIAL_POOLINGS = ("4x4", "mean", "2x2", "8x8", "none")
"""The poolings of a grid, default first. A model that has a class token also offers `cls`."""
_DEFAULT_LAYER_COUNT = 4
_POOLING_PHRASES = {
    "mean": "averaged",
    "max": "max-pooled",
    "sum": "summed",
    "none": "kept at full resolution",
    "cls": "represented by the class token",
}


@dataclass(frozen=True)
class FeatureSpec:
    """The field names are the keys of a stored network's summary.

    Args:
        architecture: The name under which the feature space is registered.
        layers: The names of its arrays.
        cost: Approximate seconds that two cores need per second of video at `frame_size`. It
            only weights progress bars.
        frame_size: The default frame side in pixels; None unless it is an image or video network.
        frame_sizes: All supported frame sides.
        row_offset: Time of row 0, in seconds; row k is centered on `row_offset + k / rate`. With
            `sampling="mean"` it is that of `get_row_offset`.
        variant: The part of the network's name after the colon.
        rate: Rows per second.
        modality: The part of a stimulus that the extractor reads.
        default_layers: The layers of a request that names none; all if empty.
        poolings: The supported values of `pooling`, default first.
        channel_counts: For each layer, its channel count, if its units are a square grid over the
            picture in the order channel, row, column. See `get_unit_layout`.
        keeps_aspect_ratio: Whether frames are scaled uniformly and cropped, not stretched.
        crop_fraction: The grid's side as a fraction of the frame's shorter side if
            `keeps_aspect_ratio`, else of each side. See `get_field_of_view`.
        download_bytes: The size of the pretrained model's files, for `RepositoryPolicy`.
        description: The methods text, a template of `str.format` with the optional fields
            `network`, `layers`, `frame_size`, `sampling` and `pooling`. The last two are phrases
            that follow "were". By default it describes a network on resized frames.
        retains_all_components: As in `FeatureSet`.
    """

    architecture: str
    layers: tuple[str, ...]
    cost: float = 0.01
    frame_size: int | None = None
    frame_sizes: tuple[int, ...] = ()
    row_offset: float = 0.0
    variant: str = ""
    rate: float = 1.0
    modality: Modality = "picture"
    default_layers: tuple[str, ...] = ()
    poolings: tuple[str, ...] = ()
    channel_counts: tuple[int, ...] = ()
    keeps_aspect_ratio: bool = False
    crop_fraction: float = 1.0
    download_bytes: int = 0
    description: str = ""
    retains_all_components: bool = False

    @classmethod
    def from_summary(cls, summary: Mapping[str, Any]) -> Self:
        """Parse a stored network's summary, which has additional keys and may lack fields."""
        values = {f.name: summary[f.name] for f in fields(cls) if f.name in summary}
        values |= {name: tuple(values[name]) for name in values if isinstance(values[name], list)}
        return cls(**values)

    @property
    def name(self) -> str:
        return f"{self.architecture}:{self.variant}".removesuffix(":")

    def resolve_layers(self, layers: Collection[str] | None) -> list[str]:
        """Return `layers`, or the default ones, in the feature space's order."""
        if unknown_layers := set(layers or ()) - set(self.layers):
            raise InputError(
                f"{self.name} has no layer {min(unknown_layers)!r}; expected `layers` from "
                f"{', '.join(self.layers)}."
            )
        selected_layers = layers or self.default_layers or self.layers
        return [layer for layer in self.layers if layer in selected_layers]

    def resolve_pooling(self, pooling: str | None) -> str | None:
        """Return `pooling` if it is supported, or the default for None."""
        if pooling is not None and pooling not in self.poolings:
            expected = ", ".join(self.poolings) or "no `pooling`"
            raise InputError(f"`pooling` is {pooling!r}, but {self.name} takes {expected}.")
        return pooling or next(iter(self.poolings), None)

    def resolve_frame_size(self, frame_size: int | None) -> int | None:
        """Return `frame_size` (pixels) if it is supported, or the default for None."""
        if frame_size is not None and frame_size not in self.frame_sizes:
            expected = ", ".join(map(str, self.frame_sizes)) or "no `frame_size`"
            raise InputError(f"`frame_size` is {frame_size}, but {self.name} takes {expected}.")
        return frame_size or self.frame_size

    def resolve_sampling(self, sampling: Sampling) -> Sampling:
        """Return "mean" only for a network that would otherwise read one frame per row.

        Other spaces, such as C3D, define their own rows. They resolve to "point", which denotes
        the rows of the spec, so that either request has the same result.
        """
        return sampling if self.frame_size and not self.row_offset else "point"

    def get_row_offset(self, sampling: Sampling) -> float:
        """Return the time of row 0 in seconds. Mean row k covers k / rate to (k + 1) / rate."""
        return 0.5 / self.rate if self.resolve_sampling(sampling) == "mean" else self.row_offset

    def describe_extraction(
        self,
        network: str,
        layers: Sequence[str],
        frame_size: int | None,
        sampling: Sampling,
        pooling: str | None,
    ) -> str:
        """Return the methods text for resolved options. `network` is the name to display."""
        subject = "Frames were resized to {frame_size} × {frame_size} pixels, and the"
        template = self.description or (
            (subject if frame_size else "The") + " layers {layers} of {network} were {sampling}."
        )
        return template.format(
            network=network,
            layers=", ".join(layers),
            frame_size=frame_size,
            sampling=_describe_sampling(sampling, self.rate),
            pooling=_describe_pooling(pooling or "none", self.modality),
        )

    def get_unit_layout(self, layer: str, unit_count: int) -> tuple[int, int, int] | None:
        """Return the (channel, row, column) counts of `layer`, or None if it is not a grid.

        `unit_count` is the width of the extracted array, which reflects `frame_size` and `pooling`.
        """
        if not self.channel_counts:
            return None
        channel_count = self.channel_counts[self.layers.index(layer)]
        side = math.isqrt(unit_count // channel_count)
        if channel_count * side**2 != unit_count:
            raise ValueError(f"{unit_count=} is not a square grid with {channel_count=}.")
        return channel_count, side, side

    def get_field_of_view(self, aspect_ratio: float) -> tuple[float, float]:
        """Return the fractions (width, height) of the frame that the grid covers, at its center.

        `aspect_ratio` is the displayed frame's width divided by its height.
        """
        ratio = aspect_ratio if self.keeps_aspect_ratio else 1.0
        return self.crop_fraction / max(ratio, 1.0), self.crop_fraction * min(ratio, 1.0)


def select_default_layers(layers: Sequence[str]) -> tuple[str, ...]:
    """Return the last layer of each quarter of `layers`."""
    count = min(_DEFAULT_LAYER_COUNT, len(layers))
    return tuple(layers[math.ceil(len(layers) * (i + 1) / count) - 1] for i in range(count))


def estimate_transformer_cost(channel_counts: Sequence[int], token_count: int) -> float:
    """Return the seconds that two cores need for one pass through blocks of these widths."""
    return sum(24 * count**2 for count in channel_counts) * token_count / 1.5e11


def get_pooled_side(pooling: str, side: int) -> int:
    """Return the side of a square grid after `pooling`, which never enlarges it."""
    if pooling == "none":
        return side
    return 1 if pooling in ("mean", "cls") else min(side, int(pooling.partition("x")[0]))


def _describe_sampling(sampling: Sampling, rate: float) -> str:
    if sampling == "point":
        return f"read {'once' if rate == 1 else f'{rate:g} times'} a second"
    interval = "second" if rate == 1 else f"{1 / rate:g} s"
    return f"averaged over each {interval}, with frames weighted by their time on screen"


def _describe_pooling(pooling: str, modality: Modality) -> str:
    if (pooling, modality) == ("mean", "picture"):
        return "averaged over the image"
    if pooling in _POOLING_PHRASES:
        return _POOLING_PHRASES[pooling]
    if pooling in SPATIAL_POOLINGS:
        return f"averaged over a grid of at most {pooling.replace('x', ' × ')} cells"
    return f"pooled by `{pooling}`"


VGG16 = FeatureSpec(
    "vgg16", LAYERS, 0.035, DEFAULT_FRAME_SIZE, FRAME_SIZES, channel_counts=(128, 256, 512, 512)
)
PROCESS_MEMORY = replace(VGG16, architecture="process-memory", cost=6 * VGG16.cost)
C3D = FeatureSpec(
    "c3d",
    ("block1", *LAYERS, "fc6", "fc7"),
    0.12,
    112,
    (112,),
    row_offset=0.5,
    channel_counts=(64, *VGG16.channel_counts, 4096, 4096),
)
