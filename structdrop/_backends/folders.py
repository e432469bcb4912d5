"""Where native binaries, and the record of verified kernels, are kept."""

import os
from pathlib import Path

from .interface import Unavailable


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "structdrop")
    folder = Path(os.environ.get("STRUCTDROP_CACHE") or default)
    try:
        return folder.expanduser().absolute()
    except (RuntimeError, OSError) as error:
        raise Unavailable(
            f"the cache folder {folder} cannot be found ({error}). Set STRUCTDROP_CACHE to an absolute path."
        ) from error
