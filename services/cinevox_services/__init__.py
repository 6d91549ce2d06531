"""Shared by the gateway and the workers: settings, database, object store and job table."""
