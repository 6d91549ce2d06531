"""An administrator's restrictions on the pretrained models that a server downloads."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from cinevox_science.errors import InputError
from cinevox_science.features.spec import FeatureSpec
from cinevox_science.features.transformers import hub


@dataclass(frozen=True)
class RepositoryPolicy:
    """`patterns` are case-insensitive shell patterns of OWNER/NAME, optionally with @COMMIT.

    They apply to `hf:`, `transcript:` and `timm:NAME`, whose repository is timm/NAME.
    """

    patterns: Sequence[str]
    max_bytes: int

    def check_name(self, name: str) -> None:
        """Check a network's name before any request to the Hub. Commits are not compared."""
        self._check_repository(name, has_commit=False)

    def check_spec(self, spec: FeatureSpec) -> None:
        """Check a network's repository, commit and size before its weights are downloaded."""
        self._check_repository(spec.name, has_commit=True)
        if spec.download_bytes > self.max_bytes:
            raise InputError(
                f"{spec.name} has {spec.download_bytes:,} bytes; this server's "
                f"CINEVOX_MAX_MODEL_BYTES is {self.max_bytes:,}."
            )

    def _check_repository(self, name: str, *, has_commit: bool) -> None:
        architecture, _, variant = name.partition(":")
        if architecture in hub.ARCHITECTURES:
            repository_id, commit = hub.parse_variant(variant)
        elif architecture == "timm":
            repository_id, commit = f"timm/{variant}", None
        else:
            return
        for pattern in self.patterns:
            id_pattern, _, allowed_commit = pattern.lower().partition("@")
            is_allowed_commit = not has_commit or allowed_commit in ("", commit)
            if is_allowed_commit and fnmatchcase(repository_id.lower(), id_pattern):
                return
        raise InputError(
            f"The repository of {name} is not allowed; this server's CINEVOX_ALLOWED_REPOSITORIES "
            f"is {','.join(self.patterns)!r}."
        )
