"""Saves a run after each epoch, and resumes it."""

from pathlib import Path
from typing import Any

import torch

from .options import Options, flag
from .ranks import RANK

# These may change when a run is resumed.
_FREE = {
    "checkpoints",
    "resume",
    "runs",
    "device",
    "workers",
    "data_root",
    "save",
    "top",
    "beams",
    "recalibrate",
}


def path_of(options: Options) -> Path | None:
    return options.checkpoints and options.checkpoints / f"{options.method}-seed{options.seed}.pt"


def check(options: Options, splits_data: bool = False) -> None:
    """Raise if the run would overwrite a checkpoint, or go on from that of another experiment.

    `options.classes` names the model's outputs. `splits_data` says that the recipe holds out texts itself.
    """
    if not (path := path_of(options)):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        return
    if not options.resume:
        raise ValueError(f"{path} exists; pass --resume, or another folder as --checkpoints")
    saved = torch.load(path, "cpu", mmap=True)["options"]
    if splits_data and "classes" not in saved:
        raise ValueError(
            f"{path} is from structdrop 0.2.0, which held out other rows, so trained ones would be tested; "
            "finish it with that release's script, or pass another folder as --checkpoints"
        )
    for name, value in _settled(options).items():
        if saved.get(name, value) != value and name == "classes":
            raise ValueError(
                f"{path} was trained on other classes or tokens than the data now has; "
                "restore the data, or pass another folder as --checkpoints"
            )
        if saved.get(name, value) != value:
            raise ValueError(f"{path} was made with {flag(name)} {saved[name]}, not {value}; pass the same")


def load(options: Options, parts: dict[str, Any]) -> int:
    """Returns how many epochs are done."""
    if not (path := path_of(options)) or not path.exists():
        return 0
    saved = torch.load(path, "cpu")
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    return saved["epochs"]


def save(options: Options, parts: dict[str, Any], epochs: int) -> None:
    if RANK == 0 and (path := path_of(options)):
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save(states | {"epochs": epochs, "options": _settled(options)}, path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)


def _settled(options: Options) -> dict[str, str]:
    return {name: str(value) for name, value in vars(options).items() if name not in _FREE}
