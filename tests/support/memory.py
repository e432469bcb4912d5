"""Lets tests that need gigabytes share one machine."""

import gc
from contextlib import contextmanager

import filelock
import torch


@contextmanager
def taking_turns(lock_file):
    """One process at a time is within it, and gives its GPU memory back before the next may enter."""
    with filelock.FileLock(lock_file):
        try:
            yield
        finally:
            gc.collect()
            torch.cuda.empty_cache()
