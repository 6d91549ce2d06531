"""Atlas regions, groups of regions, and their voxel indices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.geometry.orientation import reorient_space
from cinevox_science.geometry.region_names import list_aliases
from cinevox_science.geometry.space import Space, gather_by_position

# Based on the sections of Glasser et al. 2016; the motion areas of MT+ are assigned to dorsal.
GLASSER_GROUPS = {
    "early": ("V1", "V2", "V3", "V4"),
    "ventral": ("V8", "VVC", "PIT", "FFC", "VMV1", "VMV2", "VMV3"),
    "dorsal": ("V3A", "V3B", "V6", "V6A", "V7", "IPS1", "MT", "MST", "FST", "V4t"),
}
MAX_PAIRED_REGION_COUNT = 12


@dataclass(frozen=True)
class Atlas:
    """`labels` (voxel_count,) indexes `regions` for each position of `space`; −1 is no region."""

    space: Space
    labels: Array
    regions: list[str]


@dataclass(frozen=True, eq=False)
class Region:
    name: str
    voxel_indices: Array
    is_group: bool = False


def resolve_groups(
    regions: Sequence[str], groups: Mapping[str, Sequence[str]] | None
) -> dict[str, list[str]]:
    """Map each group to its regions' full names. `V1` matches both `L_V1_ROI` and `R_V1_ROI`.

    If `groups` is None, Glasser's atlas has `GLASSER_GROUPS` and other atlases have no groups.
    """
    regions_by_alias: dict[str, set[str]] = {}
    for region in regions:
        for alias in list_aliases(region):
            regions_by_alias.setdefault(alias, set()).add(region)
    if groups is None:
        is_glasser = all(name in regions_by_alias for name in chain(*GLASSER_GROUPS.values()))
        groups = GLASSER_GROUPS if is_glasser else {}
    members = {}
    for group, names in groups.items():
        if group in regions:
            raise InputError(f"The group {group!r} has the name of a region. Rename the group.")
        if unknown_names := [name for name in names if name not in regions_by_alias]:
            raise InputError(
                f"The group {group!r} lists {unknown_names[0]!r}, which the atlas lacks. Its first "
                f"regions are {', '.join(regions[:6])}."
            )
        members[group] = sorted({region for name in names for region in regions_by_alias[name]})
    return members


def locate_regions(atlas: Atlas, groups: Mapping[str, Sequence[str]], space: Space) -> list[Region]:
    """Return the groups, then the regions, that have voxels in `space`, with indices into it."""
    labels = atlas.labels
    if atlas.space.kind != "array":
        atlas_space = reorient_space(atlas.space, space, "atlas")
        labels = gather_by_position(space.positions, atlas_space.positions, labels, -1)
    indices = {name: index for index, name in enumerate(atlas.regions)}
    regions = [
        Region(group, np.flatnonzero(np.isin(labels, [indices[name] for name in names])), True)
        for group, names in groups.items()
    ]
    regions += [Region(name, np.flatnonzero(labels == index)) for name, index in indices.items()]
    if not (regions := [region for region in regions if len(region.voxel_indices)]):
        raise InputError(f"The atlas labels none of the recording's {len(labels):,} voxels.")
    return regions


def list_contrast_pairs(regions: Sequence[Region]) -> list[tuple[Region, Region]]:
    """Return all pairs of groups, and of up to `MAX_PAIRED_REGION_COUNT` single regions."""
    single_regions = [region for region in regions if not region.is_group]
    pairs = list(combinations((region for region in regions if region.is_group), 2))
    if len(single_regions) <= MAX_PAIRED_REGION_COUNT:
        pairs += combinations(single_regions, 2)
    return pairs
