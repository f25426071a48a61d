"""The records that cross boundaries: between stages, processes and hosts."""
