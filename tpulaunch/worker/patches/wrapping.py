"""Put a function of our own around one of a library's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

Stock = Callable[..., Any]


def around(owner: Any, name: str) -> Callable[[Stock], None]:
    """Decorates a function that takes the stock one, and then the stock one's arguments."""

    def replace(own: Stock) -> None:
        is_classmethod = isinstance(inspect.getattr_static(owner, name), classmethod)
        stock = getattr(owner, name).__func__ if is_classmethod else getattr(owner, name)

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return own(stock, *args, **kwargs)

        setattr(owner, name, classmethod(patched) if is_classmethod else patched)

    return replace
