"""A table of the demo's planted and recovered values."""

from cinevox.connection import Json
from cinevox.demo.study import SUBJECT, WINDOWS
from cinevox.demo.subject import REGIONS
from cinevox.result import Result
from cinevox.study.analysis import ResultName
from cinevox_services.schemas.enums import JobKind

COLUMNS = (
    *("Simulated region", "Planted window (s)", "Recovered (s)", "Planted space", "Winner"),
    *("r, vision", "r, joint", "Ceiling"),
)
LEGEND = (
    "All data are simulated. Recovered is the region's `trw` with its 90% interval. Such memory\n"
    "can pass for slow vessels, so estimates are usually too low, and intervals wide. Winner is\n"
    "the joint model's feature space with the largest part of R². r is held-out accuracy."
)
_PLANTED_SPACES = {**dict.fromkeys(WINDOWS, "vision"), "auditory": "sound"}


def build_rows(results: dict[ResultName, Result]) -> list[list[str]]:
    def index_regions(model: str, kind: JobKind) -> dict[str, Json]:
        rows = results[model, SUBJECT, kind].regions
        return {row["region"]: row for row in rows if row.get("map", "trw") == "trw"}

    maps = index_regions("vision", JobKind.MAPS)
    vision, joint = (index_regions(m, JobKind.EVALUATION) for m in ("vision", "vision and sound"))
    rows = []
    for region in REGIONS:
        # The few significant voxels of a region without signal are false discoveries.
        is_mapped, has_winner = (
            table[region]["significant"] > 0.05 * table[region]["voxels"]
            for table in (vision, joint)
        )
        interval = "{estimate:.1f} ({low:.1f}–{high:.1f})"
        rows.append(
            [
                region,
                f"{WINDOWS[region]:g}" if region in WINDOWS else "–",
                interval.format_map(maps[region]) if is_mapped else "–",
                _PLANTED_SPACES.get(region, "–"),
                joint[region]["winning_space"] if has_winner else "–",
                f"{vision[region]['r']:.2f}",
                f"{joint[region]['r']:.2f}",
                f"{joint[region]['ceiling']:.2f}",
            ]
        )
    return rows
