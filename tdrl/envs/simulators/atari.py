"""Seeding an Atari game without loading it again, which takes ten times as long as a reset."""

import struct
from typing import Any

import numpy as np

_HEADER = 24  # the bytes of a saved state before the length of the emulator's part


class QuickLoader:
    """Stands in for an `AtariEnv`'s `load_game`, and leaves the emulator just as that would.

    Two loads differ only in the generator behind sticky actions. So the state after the first is
    kept, and later ones restore it with the generator of their own seed written in. If that
    generator cannot be found in the state, the game is loaded each time.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._around: tuple[bytes, bytes] | None = None

    def __call__(self) -> None:
        """Put the emulator into its state after loading, for the seed that it has been given."""
        ale = self._env.ale
        generator = _generator_text(ale.getInt("random_seed"))
        if self._around is None:
            type(self._env).load_game(self._env)
            loaded = ale.cloneState(include_rng=True)
            before, found, after = loaded.serialize().rpartition(_with_length(generator))
            self._kind, self._length = type(loaded), len(generator)
            self._around = (before, after) if found else None
            return
        before, after = self._around
        state = bytearray(before + _with_length(generator) + after)
        (length,) = struct.unpack_from("<i", state, _HEADER)
        struct.pack_into("<i", state, _HEADER, length + len(generator) - self._length)
        ale.restoreState(self._kind(bytes(state)))


def speed_up_seeding(env: Any) -> None:
    """Give an `AtariEnv` a `QuickLoader`. Leave any other env as it is."""
    if type(env).__name__ == "AtariEnv" and type(env).__module__.startswith("ale_py."):
        env.load_game = QuickLoader(env)


def _generator_text(seed: int) -> bytes:
    """A newly seeded Mersenne Twister, as C++ prints it."""
    words = np.random.RandomState(seed % 2**32).get_state()[1]  # type: ignore[index]
    return " ".join(map(str, [*words.tolist(), len(words)])).encode()


def _with_length(text: bytes) -> bytes:
    return struct.pack("<i", len(text)) + text
