"""A seeded random walk on real machines, against a plain model. `python -m walk --help` says how to run it."""
