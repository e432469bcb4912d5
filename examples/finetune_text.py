"""Fine-tunes a pretrained encoder on a CSV of labelled texts, with one of the layers after each of its own."""

import argparse
import csv
import io
import math
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import structdrop as sd

BLOCK_LAYERS = {
    "dropblock": sd.DropBlock,
    "batchdropblock": sd.BatchDropBlock,
    "probdropblock": sd.ProbDropBlock,
}
METHODS = ("attentiondropout", *BLOCK_LAYERS, "dropout", "none")
HELD_OUT = 0.2
# A layer vector starts from noise, so it needs larger steps than pretrained weights do.
VECTOR_LEARNING_RATE = 1e-3
# What spreadsheets and data frames write for a missing value.
NO_VALUE = re.compile(r"|n/a|nan|null|#.*[!?]|#n/a")


class Example(NamedTuple):
    line: int
    text: str
    label: str


def tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).split())


def decode(path: Path, encoding: str | None) -> str:
    """Unicode, with or without a BOM, or else what Excel writes in western Europe and the Americas."""
    candidates = [encoding] if encoding else ["utf_8", "utf_16", "utf_32", "cp1252"]
    decoded = charset_normalizer.from_path(path, cp_isolation=candidates).best()
    if decoded is None:
        raise ValueError(f"it is not text in {' or '.join(candidates)}; save it as CSV, or pass --encoding")
    return str(decoded)


def parse(content: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, and the line on which it starts."""
    reader = csv.reader(
        io.StringIO(content, newline=""), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for row in reader:
            if any(cells := [tidy(cell) for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f'line {line}: {error}; quote the whole text, and write a quote in it as ""'
        ) from None


def find_header(content: str, columns: list[str]) -> tuple[str, int, list[str]]:
    """The separator, line and names of the row that has the columns. A title may stand above it."""
    top = "".join(content.splitlines(keepends=True)[:20])
    rows = [
        (separator, line, [cell.casefold() for cell in cells])
        for separator in ",;\t|"
        for line, cells in parse(top, separator, strict=False)
    ]
    if not rows:
        raise ValueError(f"it is empty; give it a header with {columns}, and a row for each text")
    separator, line, names = max(rows, key=lambda row: (len({*columns} & {*row[2]}), -row[1], len(row[2])))
    for column, option in zip(columns, ("--text-column", "--label-column"), strict=True):
        if names.count(column) != 1:
            problem = "is there twice" if column in names else "is missing"
            raise ValueError(
                f"column {column!r} {problem}: line {line} has {names}; choose one with {option}"
            )
    return separator, line, names


def read_examples(content: str, text_column: str, label_column: str) -> list[Example]:
    columns = [tidy(text_column).casefold(), tidy(label_column).casefold()]
    separator, header_line, names = find_header(content, columns)
    width = max(index for index, name in enumerate(names) if name) + 1
    examples = []
    for line, cells in parse(content, separator, strict=True):
        if line <= header_line:
            continue
        if any(cells[width:]):
            raise ValueError(
                f"line {line} has more fields than the header; quote a text that holds {separator!r}"
            )
        row = dict(zip(names, cells, strict=False))
        text, label = (row.get(column, "") for column in columns)
        if NO_VALUE.fullmatch(label.casefold()):
            raise ValueError(
                f"line {line} has the label {label!r}, which is no class; fill it in or remove the row"
            )
        if not text:
            raise ValueError(f"line {line} has no text; fill it in or remove the row")
        examples.append(Example(line, text, class_of(label)))
    return examples


def class_of(label: str) -> str:
    """Case does not tell classes apart, nor does the way in which a spreadsheet writes a number."""
    label = unicodedata.normalize("NFKC", tidy(label)).casefold()
    if re.fullmatch(r"-?\d+([.,]0+|(\.\d+)?e\+\d+)", label):
        return f"{float(label.replace(',', '.')):.15g}"
    return label


def check_labels(examples: list[Example], allowed: list[str] | None) -> list[str]:
    """Returns the classes."""
    counts = Counter(example.label for example in examples)
    for line, _, label in examples:
        if allowed and label not in map(class_of, allowed):
            raise ValueError(f"line {line} has the label {label!r}; use one of {allowed}")
        if counts[label] == 1:
            raise ValueError(
                f"only line {line} has the label {label!r}; correct it, or add more texts with it"
            )
    if len(counts) < 2:
        raise ValueError(f"its labels are {sorted(counts)}; give it texts of two classes or more")
    return sorted(counts)


def split(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """To train on, and held out. Both have every class."""
    by_label = defaultdict(list)
    for index in torch.randperm(len(examples)).tolist():
        by_label[examples[index].label].append(examples[index])
    held_out = {
        example for group in by_label.values() for example in group[: math.ceil(HELD_OUT * len(group))]
    }
    return [example for example in examples if example not in held_out], sorted(held_out)


def make_layer(arguments: argparse.Namespace, hidden_size: int) -> nn.Module:
    if arguments.method == "attentiondropout":
        return sd.AttentionDropout(hidden_size, arguments.p, prefix=1)  # the classifier reads the first token
    if arguments.method == "dropout":
        return sd.Dropout(arguments.p)
    return BLOCK_LAYERS[arguments.method](arguments.p, arguments.block_size)


class Classifier:
    def __init__(self, arguments: argparse.Namespace, classes: list[str]) -> None:
        self.arguments, self.classes = arguments, classes
        self.tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        self.model = AutoModelForSequenceClassification.from_pretrained(
            arguments.model,
            id2label=dict(enumerate(classes)),
            label2id={name: index for index, name in enumerate(classes)},
            problem_type="single_label_classification",
            ignore_mismatched_sizes=True,  # a model that was tuned before gets a new head
            dtype=torch.float32,
        ).to(arguments.device)
        self.sites = []
        if arguments.method != "none":
            layer = make_layer(arguments, self.model.config.hidden_size)
            self.sites = sd.attach(self.model, layer, attention=arguments.attention)

    def batches(self, examples: list[Example]) -> Iterator[dict[str, Tensor]]:
        length = min(self.arguments.max_length, self.tokenizer.model_max_length)
        for start in range(0, len(examples), self.arguments.batch_size):
            _, texts, labels = zip(*examples[start : start + self.arguments.batch_size], strict=True)
            batch = self.tokenizer(
                list(texts), padding=True, truncation=True, max_length=length, return_tensors="pt"
            )
            batch["labels"] = torch.tensor([self.classes.index(label) for label in labels])
            yield batch.to(self.arguments.device)

    def train(self, examples: list[Example]) -> None:
        steps = self.arguments.epochs * math.ceil(len(examples) / self.arguments.batch_size)
        vectors = [layer.weight for layer in self.model.modules() if isinstance(layer, sd.AttentionDropout)]
        weights = [
            weight for weight in self.model.parameters() if not any(weight is vector for vector in vectors)
        ]
        groups = [{"params": weights}, {"params": vectors, "lr": VECTOR_LEARNING_RATE}]
        optimizer = torch.optim.AdamW(groups, self.arguments.learning_rate)
        schedule = sd.LinearSchedule(self.model, steps) if self.sites else None
        self.model.train()
        with tqdm(total=steps, unit="step") as progress:
            for _ in range(self.arguments.epochs):
                for batch in self.batches([examples[index] for index in torch.randperm(len(examples))]):
                    loss = self.model(**batch).loss
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    if schedule:
                        schedule.step()
                    progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                    progress.update()
        self.model.eval()

    @torch.no_grad()
    def accuracy(self, examples: list[Example]) -> float:
        hits = [self.model(**batch).logits.argmax(1) == batch["labels"] for batch in self.batches(examples)]
        return torch.cat(hits).float().mean().item()

    @torch.no_grad()
    def attended_tokens(self, examples: list[Example]) -> list[tuple[float, int, str]]:
        """Each token's mean coefficient over layers and texts, where 1 is an even share, and its count."""
        outputs: list[tuple[Any, Tensor]] = []

        def collect(block: nn.Module, _: Any, output: Any) -> None:
            outputs.append((block.structdrop, output[0] if isinstance(output, tuple) else output))

        hooks = [self.model.get_submodule(site).register_forward_hook(collect) for site in self.sites]
        special = torch.tensor(self.tokenizer.all_special_ids, device=self.arguments.device)
        shares = defaultdict(list)
        for batch in self.batches(examples):
            outputs.clear()
            self.model(**batch)
            words = ~torch.isin(batch["input_ids"], special)
            mean = torch.stack([layer.attention(x, words) for layer, x in outputs]).mean(0)
            relative = mean * words.sum(1, keepdim=True)
            for token, share in zip(
                batch["input_ids"][words].tolist(), relative[words].tolist(), strict=True
            ):
                shares[self.tokenizer.decode([token]).strip()].append(share)
        for hook in hooks:
            hook.remove()
        return sorted(
            ((sum(seen) / len(seen), len(seen), token) for token, seen in shares.items()), reverse=True
        )

    def save(self, folder: Path) -> None:
        if self.sites:
            sd.detach(self.model)
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("csv", type=Path, help="a header, and then a text and its label on each row")
    add("--text-column", default="text", help="its name in the header")
    add("--label-column", default="label", help="its name in the header")
    add("--labels", nargs="+", help="the labels that are allowed; by default, any that occurs twice")
    add("--encoding", help="needed only if the file is in neither Unicode nor Windows-1252")
    add("--model", default="distilbert/distilbert-base-uncased", help="a name on Hugging Face, or a folder")
    add("--method", default=METHODS[0], choices=METHODS, type=str.lower, help="the layer")
    add("--attention", action="store_true", help="drop attention probabilities with the layer too")
    add("--p", type=float, default=0.1, help="the share dropped at the end of the ramp")
    add("--block-size", type=int, default=4, help="the side of a block")
    add("--epochs", type=int, default=3, help="passes over the training texts")
    add("--batch-size", type=int, default=16, help="texts in a step")
    add("--max-length", type=int, default=128, help="tokens, after which a text is cut")
    add("--learning-rate", type=float, default=3e-5, help="of AdamW")
    add("--top", type=int, default=15, help="how many of the most attended tokens to print")
    add("--save", type=Path, help="a folder for the tuned model, which then loads without structdrop")
    add("--seed", type=int, default=0, help="of the split, the new weights, the batches and the masks")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to train")
    arguments = parser.parse_args(argv)
    for name in ("epochs", "batch_size", "max_length", "learning_rate", "top"):
        if not getattr(arguments, name) > 0:
            parser.error(f"--{name.replace('_', '-')} is {getattr(arguments, name)}; use more than 0")
    if arguments.attention and arguments.method in ("attentiondropout", "none"):
        parser.error(f"--attention does not go with --method {arguments.method}; choose another method")
    if tidy(arguments.text_column).casefold() == tidy(arguments.label_column).casefold():
        parser.error(f"--text-column and --label-column are both {arguments.text_column!r}; name two columns")
    try:
        sd.DropBlock(arguments.p, arguments.block_size)
        torch.zeros(1, device=arguments.device)
    except (ValueError, RuntimeError, AssertionError) as error:
        parser.error(str(error))
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    try:
        content = decode(arguments.csv, arguments.encoding)
        examples = read_examples(content, arguments.text_column, arguments.label_column)
        classes = check_labels(examples, arguments.labels)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot use {arguments.csv}: {error}")
    torch.manual_seed(arguments.seed)
    training, held_out = split(examples)
    print(f"{len(training)} texts to train on and {len(held_out)} held out, in the classes {classes}")
    try:
        classifier = Classifier(arguments, classes)
        if arguments.save:
            arguments.save.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot tune {arguments.model}: {error}")
    classifier.train(training)
    print(f"held-out accuracy with {arguments.method}: {classifier.accuracy(held_out):.1%}")
    if arguments.method == "attentiondropout":
        print("most attended tokens of the held-out texts (1.00 is an even share):")
        for share, count, token in classifier.attended_tokens(held_out)[: arguments.top]:
            print(f"{share:8.2f}  {token:<20} seen {count}")
    if arguments.save:
        classifier.save(arguments.save)


if __name__ == "__main__":
    main()
