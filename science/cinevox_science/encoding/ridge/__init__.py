"""Ridge regression with one penalty per voxel."""
