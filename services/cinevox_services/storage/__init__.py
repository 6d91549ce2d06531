"""The object store, stored arrays, checksums and backups."""
