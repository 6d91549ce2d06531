"""Alembic migrations of the database, applied at startup under the write lock."""
