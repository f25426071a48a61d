"""What the tests use in place of a TPU: fake hosts, CPU-backed chips, a metadata server."""
