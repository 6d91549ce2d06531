"""Several rendered figures in one image."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from cinevox_science.figures.rendering import render_as_png

_TITLE_PIXELS = 36


@render_as_png
def stack_figures(figures: Mapping[str, bytes]) -> Figure:
    """Stack PNG `figures` of equal size from top to bottom, each under its key."""
    images = [np.asarray(Image.open(io.BytesIO(content))) for content in figures.values()]
    (height, width, _), figure = images[0].shape, Figure()
    total_height = (height + _TITLE_PIXELS) * len(images)
    figure.set_layout_engine("none")
    figure.set_size_inches(width / figure.dpi, total_height / figure.dpi)
    for index, (title, image) in enumerate(zip(figures, images, strict=True), 1):
        bottom = total_height - index * (height + _TITLE_PIXELS)
        figure.figimage(image, 0, bottom, origin="upper")
        figure.text(0.02, (bottom + height + 6) / total_height, f"{title:.80}", weight="bold")
    return figure
