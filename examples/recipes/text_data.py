"""The text data sets: the papers' tasks, through `datasets`, or a user's CSV file."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import labelled_csv, text_files
from .options import Options
from .training import Split

HELD_OUT = 0.2

Sample = tuple[tuple[str, ...], int]  # a text or a pair of texts, and the number of its class


class Task(NamedTuple):
    repository: str
    config: str
    columns: tuple[str, ...]
    test: str = "validation"  # GLUE's test labels are secret


TASKS = {
    "mnli": Task("nyu-mll/glue", "mnli", ("premise", "hypothesis"), "validation_matched"),
    "qnli": Task("nyu-mll/glue", "qnli", ("question", "sentence")),
    "rte": Task("nyu-mll/glue", "rte", ("sentence1", "sentence2")),
    "qqp": Task("nyu-mll/glue", "qqp", ("question1", "question2")),
    "imdb": Task("stanfordnlp/imdb", "plain_text", ("text",), "test"),
}


class Texts(NamedTuple):
    train: list[Sample]
    test: list[Sample]
    classes: list[str]


def load(options: Options) -> Texts:
    return _task(TASKS[options.data], options.data_root) if options.data in TASKS else _csv(options)


def tokenized(samples: list[Sample], tokenizer: Any, max_length: int) -> Split:
    return Split(samples, partial(_collate, tokenizer, min(max_length, tokenizer.model_max_length)))


def _collate(tokenizer: Any, length: int, samples: list[Sample]) -> tuple[Any, Tensor]:
    texts, labels = zip(*samples, strict=True)
    columns = map(list, zip(*texts, strict=True))
    inputs = tokenizer(*columns, padding=True, truncation=True, max_length=length, return_tensors="pt")
    return inputs, torch.tensor(labels)


def _task(task: Task, root: Path | None) -> Texts:
    from datasets import load_dataset

    if root and not root.is_dir():
        raise ValueError(f"--data-root {root} is no folder; pass a copy of the repository {task.repository}")
    splits = load_dataset(str(root or task.repository), task.config)
    train, test = (
        [(tuple(row[column] for column in task.columns), row["label"]) for row in splits[name].to_list()]
        for name in ("train", task.test)
    )
    return Texts(train, test, splits["train"].features["label"].names)


def _csv(options: Options) -> Texts:
    """A row's side depends on its text alone: not on the seed, on its label, or on the other rows."""
    lines = text_files.read_lines(Path(options.data), options.encoding)
    examples = labelled_csv.read_examples(lines, options.text_column, options.label_column)
    texts = Texts([], [], labelled_csv.check_labels(examples, options.labels))
    numbers = {label: number for number, label in enumerate(texts.classes)}
    for _, text, label in examples:
        side = texts.test if text_files.is_held_out(text, HELD_OUT) else texts.train
        side.append(((text,), numbers[label]))
    if not texts.test:
        raise ValueError("about one text in five is held out, and none of these is; add more texts")
    if untrained := set(numbers.values()) - {number for _, number in texts.train}:
        raise ValueError(
            f"each text of the class {texts.classes[min(untrained)]!r} is held out; add more of them"
        )
    return texts
