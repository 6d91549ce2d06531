"""The extractor and the options that determine a feature space's values."""

import re
from ast import literal_eval
from dataclasses import dataclass
from typing import Self

from cinevox_science.features.spec import Sampling

_PATTERN = re.compile(
    r"(.+?)\(source=('.*'), weights=(\w+), frame_size=(\w+), precision=(\w+), "
    r"decoding_version=(\d+)(?:, sampling=(mean))?(?:, pooling=(\w+))?\)"
)


@dataclass(frozen=True)
class FeatureOrigin:
    """`str` gives the `origin` of a `FeatureSet`, which saved models compare.

    Attributes:
        network: The name of the `FeatureSpec`.
        pretrained: The revision or the checksum of the pretrained weights; empty if there are none.
        weights_sha256: The hash of trained or imported weights.
    """

    network: str
    pretrained: str
    weights_sha256: str | None
    frame_size: int | None
    precision: str
    decoding_version: int
    sampling: Sampling
    pooling: str | None

    def __str__(self) -> str:
        # Models that predate `sampling` used "point".
        suffix = "" if self.sampling == "point" else f", sampling={self.sampling}"
        suffix += f", pooling={self.pooling}" if self.pooling else ""
        return (
            f"{self.network}(source={self.pretrained!r}, weights={self.weights_sha256}, "
            f"frame_size={self.frame_size}, precision={self.precision}, "
            f"decoding_version={self.decoding_version}{suffix})"
        )

    @classmethod
    def parse_text(cls, text: str) -> Self | None:
        """The inverse of `str`. Returns None for an `origin` that a user chose."""
        if not (match := _PATTERN.fullmatch(text)):
            return None
        network, source, digest, size, precision, version, sampling, pooling = match.groups()
        return cls(
            network,
            literal_eval(source),
            None if digest == "None" else digest,
            None if size == "None" else int(size),
            precision,
            int(version),
            "mean" if sampling else "point",
            pooling,
        )
