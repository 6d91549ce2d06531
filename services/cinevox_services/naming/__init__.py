"""Titles of results, and the names that users give to results, jobs and uploads."""

from cinevox_services.naming.titles import (
    assign_title,
    backfill_naming,
    name_job,
    rename_resource,
)

__all__ = ["assign_title", "backfill_naming", "name_job", "rename_resource"]
