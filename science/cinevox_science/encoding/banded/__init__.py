"""Banded ridge regression: one penalty per feature space and voxel, by model averaging."""
