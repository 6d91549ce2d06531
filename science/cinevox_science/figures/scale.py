"""Color scales: the default range of a map, its threshold, and the color of each value."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from matplotlib import colormaps

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.figures.style import ANGLE_NAMES, MapSpec, get_array_style

COLOR_COUNT = 255
ColormapName = Literal[
    "viridis",
    "cividis",
    "magma",
    "hot",
    "YlOrRd",
    "turbo",
    "RdBu_r",
    "coolwarm",
    "PuOr_r",
    "twilight",
]
ThresholdRule = Literal["min", "min_absolute", "max"]


@dataclass(frozen=True, kw_only=True)
class ScaleOptions:
    """
    Attributes:
        low, high: The values at the ends of `colormap`. On a diverging scale, the default of each
            is the negative of the other.
        threshold: Hide the values below this: by absolute value on a diverging scale. For p and q,
            hide those above it.
        max_q: Hide the voxels whose q-value is not below this.
    """

    colormap: ColormapName | None = None
    low: float | None = None
    high: float | None = None
    threshold: float | None = None
    max_q: float | None = None


@dataclass(frozen=True, kw_only=True)
class ColorScale:
    """A categorical scale spans 0.5 to `len(categories)` + 0.5."""

    colormap: str
    low: float
    high: float
    is_logarithmic: bool
    threshold_rule: ThresholdRule
    threshold: float | None
    categories: Sequence[str]

    def list_tick_values(self) -> list[float]:
        """Return the values at the start, the middle and the end of the color bar."""
        return [self.low, float(self.invert(np.array(0.5))), self.high]

    def transform(self, values: Array) -> Array:
        """Return the position of `values` on the scale: 0 at `low` and 1 at `high`."""
        values, low, high = np.asarray(values, float), self.low, self.high
        if self.is_logarithmic:
            values = np.log10(values.clip(min=sys.float_info.min))
            low, high = math.log10(low), math.log10(high)
        offsets: Array = values - low
        return offsets / (high - low)

    def invert(self, fractions: Array) -> Array:
        if self.is_logarithmic:
            factors: Array = np.power(self.high / self.low, fractions)
            return self.low * factors
        return self.low + (self.high - self.low) * fractions

    def compute_color_indices(self, values: Array) -> Array:
        """Return uint8 indices that count from 1 into the palette. A hidden value has 0."""
        values = np.asarray(values, float)
        is_visible = np.isfinite(values)
        if self.threshold is not None:
            magnitudes = np.abs(values) if self.threshold_rule == "min_absolute" else values
            compare = np.less_equal if self.threshold_rule == "max" else np.greater_equal
            is_visible &= compare(magnitudes, self.threshold)
        positions: Array = COLOR_COUNT * self.transform(values)
        indices: Array = np.floor(positions).clip(0, COLOR_COUNT - 1) + 1
        return np.where(is_visible, indices, 0).astype(np.uint8)


@cache
def get_palette(colormap: str) -> Array:
    """Return the uint8 RGB colors (COLOR_COUNT, 3) of a matplotlib colormap."""
    return np.asarray(colormaps[colormap](np.linspace(0, 1, COLOR_COUNT), bytes=True))[:, :3]


def fit_color_scale(spec: MapSpec, values: Array, options: ScaleOptions) -> ColorScale:
    """Return the scale of the map `spec`. The range that `options` omits is fitted to `values`."""
    style = get_array_style(spec.quantity)
    if spec.categories:
        low, high = 0.5, len(spec.categories) + 0.5
        if (options.low, options.high) != (None, None):
            raise InputError(f"`low` and `high` do not apply to the categories of {spec.array}.")
    else:
        low, high = _fit_range(np.asarray(values, float), spec.quantity)
        if style["is_signed"]:
            high = abs(options.high or options.low or high)
            low = -high
        low = low if options.low is None else options.low
        high = high if options.high is None else options.high
    if not low < high:
        raise InputError(f"`low` is {low:g} and `high` is {high:g}; expected `low` < `high`.")
    if style["is_logarithmic"] and low <= 0:
        raise InputError(f"`low` is {low:g}; a logarithmic scale requires a positive value.")
    rule: ThresholdRule = "min_absolute" if style["is_signed"] else "min"
    return ColorScale(
        colormap=options.colormap or ("turbo" if spec.categories else style["colormap"]),
        low=low,
        high=high,
        is_logarithmic=style["is_logarithmic"],
        threshold_rule="max" if style["is_probability"] else rule,
        threshold=options.threshold,
        categories=spec.categories,
    )


def _fit_range(values: Array, quantity: str) -> tuple[float, float]:
    """Round the style's percentiles outward: to powers of ten, or to two digits of the range."""
    if quantity in ANGLE_NAMES:
        return -180, 180
    style = get_array_style(quantity)
    values = np.log10(values[values > 0]) if style["is_logarithmic"] else values
    if not len(values := values[np.isfinite(values)]):
        values = np.array([-1.0, 0.0] if style["is_logarithmic"] else [0.0, 1.0])
    low, high = np.percentile(values, style["percentiles"]).tolist()
    if low == high:
        low, high = float(values.min()), float(values.max())
    if style["is_logarithmic"]:
        return 10.0 ** min(math.floor(low), math.ceil(high) - 1), 10.0 ** math.ceil(high)
    if style["is_signed"]:
        high = max(-low, high)
        low = -high
    if low == high:
        low, high = low - 0.5, high + 0.5
    digits = 1 - math.floor(math.log10(high - low))
    step = 10.0**-digits
    low_steps, high_steps = math.floor(round(low / step, 4)), math.ceil(round(high / step, 4))
    return round(low_steps * step, digits), round(high_steps * step, digits)
