"""Download, verify and convert the public data that tests and benchmarks read: `make test-data`."""
