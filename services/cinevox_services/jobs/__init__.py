"""Jobs. The job table is the source of truth; a queue message contains only a job id."""
