"""Randomness that depends on what a thing is, never on the process or the order of work."""

import hashlib

import numpy as np


def stable_hash(*identity: str | int) -> int:
    """A 63-bit hash that is the same in every process and release."""
    text = "\x1f".join(str(part) for part in identity).encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big") >> 1


def generator(*identity: str | int) -> np.random.Generator:
    """A random stream of its own for one named purpose, such as `generator(seed, "split")`."""
    return np.random.default_rng(stable_hash(*identity))
