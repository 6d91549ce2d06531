"""Converting decoded frames to 8-bit BT.709 RGB, for an SDR display."""

from functools import cache, partial

import av
import numpy as np
from av.filter import Graph
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation, VideoReformatter

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError

_UNSPECIFIED_MATRIX = 2
# Without the other flags, pairs of output pixels share their chroma, and rounding varies by CPU.
_SCALER_FLAGS = (
    Interpolation.BILINEAR
    | Interpolation.FULL_CHR_H_INT
    | Interpolation.ACCURATE_RND
    | Interpolation.BITEXACT
)
_HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
# Luminances in cd/m², from ITU-R BT.2408. Content above the HDR peak is clipped.
_SDR_WHITE = 203.0
_HDR_PEAK = 1000.0
_SDR_GAMMA = 2.4
# Constants of ITU-R BT.2100.
_PQ_M1, _PQ_M2 = 2610 / 16384, 2523 / 32
_PQ_C1, _PQ_C2, _PQ_C3 = 3424 / 4096, 2413 / 128, 2392 / 128
_HLG_A, _HLG_B, _HLG_C = 0.17883277, 0.28466892, 0.55991073
_HLG_SYSTEM_GAMMA = 1.2
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
# CIE xy chromaticities of red, green and blue. All have the D65 white point.
_BT709_PRIMARIES = ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060))
_WIDE_PRIMARIES: dict[int, tuple[tuple[float, float], ...]] = {
    ColorPrimaries.BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    ColorPrimaries.SMPTE432: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
_D65 = (0.3127, 0.3290)
_TABLE_SIZE = 2**16
# From 16-bit limited-range codes to indices into a table of `_TABLE_SIZE` entries.
_YUV_OFFSETS = np.array([[16], [128], [128]], np.float32) * 256
_YUV_RANGES = np.array([219, 224, 224]) * 256
_BT2020_MATRIX = np.array([[1, 0, 1.4746], [1, -0.164553, -0.571353], [1, 1.8814, 0]])
_BT2020_YUV_TO_RGB = (_BT2020_MATRIX * (_TABLE_SIZE - 1) / _YUV_RANGES).astype(np.float32)


class ColorConverter:
    """Converts the frames of one video. `size` is the width and height that they are resized to
    afterwards. With `decoding_version=1`, untagged video is BT.601, the transfer function and
    primaries are ignored, and frames are not scaled."""

    def __init__(self, size: int, decoding_version: int) -> None:
        self._reformat = partial(VideoReformatter().reformat, threads=1)
        self._max_tone_mapping_size = 2 * size
        self._decoding_version = decoding_version
        self._graphs: list[Graph] = []
        self._graph_key: tuple[int | str, ...] = ()

    def convert_frame(self, frame: av.VideoFrame, shape: tuple[int, int] | None = None) -> Array:
        """Return uint8 RGB (height, width, 3). HDR and wide-gamut frames are downscaled. From
        version 2 on, other progressive YUV frames are scaled to `shape` (height, width) first."""
        try:
            if self._decoding_version == 1:
                return self._convert_matrix(frame, is_bt709=False)
            if frame.color_trc in _HDR_TRANSFERS or frame.color_primaries in _WIDE_PRIMARIES:
                return self._convert_wide_gamut(frame)
            # The rule of mpv. VLC and ffplay also assume BT.709 above 576 rows.
            is_hd = frame.width >= 1280 or frame.height > 576
            is_bt709 = is_hd and frame.colorspace == _UNSPECIFIED_MATRIX
            # FFmpeg would scale RGB by way of YUV, and blend the chroma of interlaced fields.
            if (
                not shape
                or frame.interlaced_frame
                or frame.format.is_rgb
                or frame.format.has_palette
            ):
                return self._convert_matrix(frame, is_bt709)
            matrix, (height, width) = "ITU709" if is_bt709 else None, shape
            return self._reformat(
                frame, width, height, "rgb24", matrix, interpolation=_SCALER_FLAGS
            ).to_ndarray()
        except (av.FFmpegError, OSError) as error:
            raise InputError(
                f"The video's colors cannot be converted to RGB (pixel format {frame.format.name}, "
                f"H.273 matrix_coefficients={frame.colorspace}). Re-encode it as BT.709."
            ) from error

    def _convert_matrix(self, frame: av.VideoFrame, is_bt709: bool) -> Array:
        if not frame.interlaced_frame:
            matrix = "ITU709" if is_bt709 else None
            return self._reformat(frame, format="rgb24", src_colorspace=matrix).to_ndarray()
        # `VideoReformatter` ignores interlacing, and would mix the chroma of the two fields.
        frame.color_trc, frame.color_primaries = ColorTrc.UNSPECIFIED, ColorPrimaries.UNSPECIFIED
        key = frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range
        if key != self._graph_key:
            self._graph_key, self._graphs = key, _build_interlaced_graphs(frame, is_bt709)
        pixels = np.empty((frame.height, frame.width, 3), np.uint8)
        for index, graph in enumerate(self._graphs):
            graph.vpush(frame)
            pixels[index :: len(self._graphs)] = graph.vpull().to_ndarray()
        return pixels

    def _convert_wide_gamut(self, frame: av.VideoFrame) -> Array:
        primaries = frame.color_primaries
        if primaries == ColorPrimaries.UNSPECIFIED:
            primaries = ColorPrimaries.BT2020
        default_matrix = "BT2020" if primaries == ColorPrimaries.BT2020 else "ITU709"
        # FFmpeg only rescales here: its 16-bit RGB is 0.4% too dark, which PQ amplifies to 3%.
        yuv = self._reformat(
            frame,
            min(frame.width, self._max_tone_mapping_size),
            min(frame.height, self._max_tone_mapping_size),
            "yuv444p16le",
            src_colorspace=default_matrix if frame.colorspace == _UNSPECIFIED_MATRIX else None,
            dst_colorspace="BT2020",
            dst_color_range="MPEG",
            interpolation=Interpolation.AREA | Interpolation.ACCURATE_RND,
        ).to_ndarray()
        codes = (_BT2020_YUV_TO_RGB @ (yuv.reshape(-1, 3).T - _YUV_OFFSETS) + 0.5).astype(np.intp)
        # (3, pixel_count), in units of SDR white.
        linear_rgb = _build_linearization_table(frame.color_trc).take(codes, mode="clip")
        if frame.color_trc == ColorTrc.ARIB_STD_B67:
            luminance = _BT2020_LUMINANCE @ linear_rgb
            linear_rgb *= luminance ** (_HLG_SYSTEM_GAMMA - 1) * (_HDR_PEAK / _SDR_WHITE)
        if primaries in _WIDE_PRIMARIES:
            linear_rgb = _build_gamut_matrix(primaries) @ linear_rgb
        if frame.color_trc in _HDR_TRANSFERS:
            linear_rgb *= _compute_tone_gain(linear_rgb.max(0))
        encoded = linear_rgb.clip(0, 1) ** (1 / _SDR_GAMMA) * 255 + 0.5
        return np.asarray(encoded, np.uint8).T.reshape(yuv.shape)


def _build_interlaced_graphs(frame: av.VideoFrame, is_bt709: bool) -> list[Graph]:
    """Build the filter graphs that convert the fields separately: one for both, or one each."""
    scale = f"flags=bilinear:in_color_matrix={'bt709' if is_bt709 else 'auto'}"
    chains = [[("scale", f"{scale}:interl=1")]]
    if frame.height % 4 == 2 and frame.format.chroma_height(2) == 1:
        # FFmpeg rejects 4:2:0 fields with an odd row count, as in 720×486, unless they are padded.
        padding = [("pad", "iw:ih+2"), ("fillborders", "bottom=2:mode=smear")]
        crop = ("crop", "iw:ih-1:0:0:exact=1")
        chains = [
            [*padding, ("field", field_index), crop, ("scale", f"{scale}:in_v_chr_pos={offset}")]
            for field_index, offset in (("0", 64), ("1", 192))
        ]
    graphs = [Graph() for _ in chains]
    for graph, chain in zip(graphs, chains, strict=True):
        graph.threads = 1
        filters = [graph.add(name, arguments) for name, arguments in [*chain, ("format", "rgb24")]]
        graph.link_nodes(graph.add_buffer(frame), *filters, graph.add("buffersink")).configure()
    return graphs


def _decode_pq(signal: Array) -> Array:
    power = signal ** (1 / _PQ_M2)
    ratio: Array = (power - _PQ_C1).clip(0) / (_PQ_C2 - _PQ_C3 * power)
    return 10_000 * ratio ** (1 / _PQ_M1)


def _encode_pq(luminance: Array | float) -> Array:
    power = np.power(luminance / 10_000, _PQ_M1)
    return np.asarray(((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2)


@cache
def _build_linearization_table(transfer: int) -> Array:
    """Return each 16-bit code's linear value, relative to SDR white or HLG's scene peak."""
    signal = np.linspace(0, 1, _TABLE_SIZE)
    if transfer == ColorTrc.SMPTE2084:
        linear_rgb = _decode_pq(signal) / _SDR_WHITE
    elif transfer == ColorTrc.ARIB_STD_B67:
        highlights = (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12
        linear_rgb = np.where(signal <= 0.5, signal**2 / 3, highlights)
    else:
        linear_rgb = signal**_SDR_GAMMA
    return linear_rgb.astype(np.float32)


@cache
def _build_gamut_matrix(primaries: int) -> Array:
    """Return the (3, 3) matrix from linear RGB with `primaries` to linear BT.709 RGB."""

    def build_xyz_matrix(chromaticities: tuple[tuple[float, float], ...]) -> Array:
        xyz: Array = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*chromaticities, _D65)]).T
        columns, white = xyz[:, :3], xyz[:, 3]
        return np.asarray(columns * np.linalg.solve(columns, white))

    source = build_xyz_matrix(_WIDE_PRIMARIES[primaries])
    return np.linalg.solve(build_xyz_matrix(_BT709_PRIMARIES), source).astype(np.float32)


@cache
def _build_tone_curve() -> Array:
    """The EETF of ITU-R BT.2390, from `_HDR_PEAK` to `_SDR_WHITE`: the identity up to a knee, then
    a Hermite spline in the PQ domain. Return the gain at luminances from 0 to `_HDR_PEAK`."""
    luminance = np.linspace(0, _HDR_PEAK, _TABLE_SIZE).clip(1e-6)
    peak = _encode_pq(_HDR_PEAK)
    signal, white = _encode_pq(luminance) / peak, _encode_pq(_SDR_WHITE) / peak
    knee = 1.5 * white - 0.5
    t = (signal - knee) / (1 - knee)
    # Hermite basis functions, as coefficients of t**3, t**2, t and 1.
    basis = np.array([[2, -3, 0, 1], [1, -2, 1, 0], [-2, 3, 0, 0]])
    spline = np.polyval(np.array([knee, 1 - knee, white]) @ basis, t)
    mapped_luminance = _decode_pq(np.where(t > 0, spline, signal) * peak)
    return (mapped_luminance / luminance).astype(np.float32)


def _compute_tone_gain(brightest_channel: Array) -> Array:
    """Return one gain per pixel; applying it to all channels preserves the hue."""
    peak_fraction = brightest_channel * (_SDR_WHITE / _HDR_PEAK)
    indices = (peak_fraction * (_TABLE_SIZE - 1)).astype(np.intp)
    return np.asarray(_build_tone_curve().take(indices, mode="clip") / peak_fraction.clip(1))
