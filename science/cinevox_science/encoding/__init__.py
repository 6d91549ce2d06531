"""From features to voxel models: reduction, hemodynamics and ridge."""
