"""Encoding of figures, with the matplotlib settings that all of them use."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

FigureFormat = Literal["png", "svg", "pdf"]
SCREEN_DPI, PRINT_DPI = 130, 300

_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # User-supplied names may contain `$`.
    "font.size": 9,
    "axes.titley": 1,  # Automatic positioning measures every tick label.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    # Vector files keep their text editable, and each image separate.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "image.composite_image": False,
    "svg.hashsalt": "cinevox",
}
_rc_lock = threading.Lock()  # matplotlib's settings are process-global.
_output: ContextVar[tuple[FigureFormat, int]] = ContextVar("output", default=("png", SCREEN_DPI))


@contextmanager
def use_output_format(format: FigureFormat, dpi: int | None = None) -> Iterator[None]:
    """Make the plotting functions that this context calls return `format`, instead of PNG.
    Without `dpi`, the current resolution stays."""
    token = _output.set((format, dpi or _output.get()[1]))
    try:
        yield
    finally:
        _output.reset(token)


def render_as_png[**Arguments](plot: Callable[Arguments, Figure]) -> Callable[Arguments, bytes]:
    """Decorate a function that returns a figure so that it returns the bytes of a PNG file, or of
    the format that `use_output_format` selects."""

    @wraps(plot)
    def render_figure(*args: Arguments.args, **kwargs: Arguments.kwargs) -> bytes:
        (format, dpi), buffer = _output.get(), io.BytesIO()
        with _rc_lock, matplotlib.rc_context(_RC_PARAMS | {"figure.dpi": dpi}):
            figure = plot(*args, **kwargs)
            if format == "png":
                # `savefig` would draw the figure twice.
                canvas: Any = FigureCanvasAgg(figure)
                canvas.print_png(buffer, pil_kwargs={"compress_level": 3})
            else:
                metadata = {"Date" if format == "svg" else "CreationDate": None}
                figure.savefig(buffer, format=format, dpi=dpi, metadata=metadata)
        return buffer.getvalue()

    return render_figure


def create_figure(width_inches: float, height_inches: float) -> tuple[Figure, Axes]:
    figure = Figure((width_inches, height_inches))
    return figure, figure.subplots()
