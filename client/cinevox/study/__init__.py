"""Run a study from one TOML file to a report."""
