"""Prediction accuracy and statistical inference."""
