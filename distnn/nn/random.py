"""The random numbers behind initial weights and dropout."""

import threading

import numpy as np

__all__ = ["generator"]

_SHARED = 0x73686172  # Keeps the shared numbers apart from those of any replica.

_global = [np.random.default_rng(0)]


class _Scope(threading.local):
    innermost: "drawing_from | None" = None


_scope = _Scope()


def manual_seed(seed: int) -> None:
    """Seeds the initial weights of the layers that are made from now on. A program starts with the seed 0."""
    _global[0] = np.random.default_rng(seed)


def generator() -> np.random.Generator:
    """Returns the generator that a layer should draw from. In a fit, the seed, step and replica determine it."""
    return _global[0] if _scope.innermost is None else _scope.innermost.generator()


def shared_generator() -> np.random.Generator:
    """Returns a new generator that draws the same numbers in every replica of a step."""
    return _global[0] if _scope.innermost is None else np.random.default_rng((*_scope.innermost._key[:2], 0, _SHARED))


def draw_seed() -> int:
    """Returns a seed from `generator()`, for a kernel's own random numbers."""
    return int(generator().integers(2**63))


def is_seeded() -> bool:
    """Returns whether this thread is in a `drawing_from` block."""
    return _scope.innermost is not None


class drawing_from:
    """Seeds `generator()` with `key` for a block on this thread, so that a repeated step draws the same numbers."""

    def __init__(self, *key: int) -> None:
        self._key = key
        self._generator: np.random.Generator | None = None

    def generator(self) -> np.random.Generator:
        # It is made on demand, because seeding takes longer than a small layer, and most steps draw nothing.
        if self._generator is None:
            self._generator = np.random.default_rng(self._key)
        return self._generator

    def __enter__(self) -> None:
        self._outer, _scope.innermost = _scope.innermost, self

    def __exit__(self, *error: object) -> None:
        _scope.innermost = self._outer
