"""Seeded text of the kind that breaks quoting."""

import random

PIECES = (
    *"ab1 \t\n\r'\"`$%\\#;&|<>(){}[]*?!~=:,@-", "$HOME", "$(id)", "${A}", "%i", "%%", "$$", "@@job@@",
    "é", "字", "😀", "\u2028", "\x85", "\x01", "\x7f", "END", "\nEND\n", "- ", ": ", "null", "1e-4",
)  # fmt: skip


def words(seed, most=6):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randrange(8))) for _ in range(rng.randrange(most))]
