"""The hosts of a job meet before each attempt, and stay in touch until it ends.

Each runs a `client`. Host 0 also runs the `server`, which gives all of them one outcome.
"""
