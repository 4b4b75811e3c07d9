"""Temporary replacement of an object's attributes."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replace_attributes(target: object, **replacements: object) -> Iterator[None]:
    """Set attributes of `target` within the block. A missing one raises `AttributeError` before any is set."""
    originals = {name: getattr(target, name) for name in replacements}
    try:
        for name, value in replacements.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(target, name, value)
