"""Seeded draws that are the same on every machine and Python version."""

import random
from collections.abc import Iterable, Sequence
from decimal import Decimal


class SeededRandom:
    """A generator that uses only `random()`, the one method whose sequence Python guarantees across versions."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed).random

    def draw_int(self, low: int, high: int, step: int = 1) -> int:
        """Return an integer from `low` to `high` inclusive, in increments of `step`."""
        return low + step * int(self._random() * ((high - low) // step + 1))

    def draw_decimal(self, low: float, high: float, decimals: int) -> Decimal:
        """Return a number from `low` to `high` inclusive, with `decimals` digits after the point."""
        return Decimal(self.draw_int(round(low * 10**decimals), round(high * 10**decimals))).scaleb(-decimals)

    def draw_bool(self, probability: float) -> bool:
        return self._random() < probability

    def draw_item[T](self, items: Sequence[T]) -> T:
        return items[int(self._random() * len(items))]

    def draw_sample[T](self, items: Iterable[T], size: int) -> list[T]:
        pool = list(items)
        return [pool.pop(int(self._random() * len(pool))) for _ in range(size)]

    def draw_flags(self, size: int) -> list[bool]:
        """Return `size` booleans with a uniform true count. A binomial count would make `size / 2` a good guess."""
        true_count = self.draw_int(0, size)
        return self.draw_sample((index < true_count for index in range(size)), size)
