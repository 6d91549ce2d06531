"""Celery workers: load inputs, call the science, publish a result."""
