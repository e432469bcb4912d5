"""Puts a layer after each block of a model, and takes it out again.

A pickled model names the classes of `arguments`, `attention`, `changes`, `hooks` and `relay`, and holds their
attributes. Those names are a format: add to them, and never move or rename one.
"""

from .entry import attach, detach

__all__ = ["attach", "detach"]
