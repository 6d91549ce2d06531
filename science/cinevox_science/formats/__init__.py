"""Readers and writers of video, brain and weight files. No module here imports torch."""
