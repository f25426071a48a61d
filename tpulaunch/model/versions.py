"""Compare the versions of packages."""

import re


def release(version: str | None) -> tuple[int, ...]:
    """`2.1.0+xrt` as (2, 1, 0). A missing package gives (), which sorts before every release."""
    match = re.match(r"[0-9]+(\.[0-9]+)*", version or "")
    return tuple(map(int, match[0].split("."))) if match else ()
