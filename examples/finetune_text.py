"""Fine-tunes an encoder, with one of the layers, on a CSV file of labelled texts or on a paper's task."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from recipes import checkpoints, ranks, text_data, text_models
from recipes.options import LAYERS, Options, add_shared, complete, each_run, flag
from recipes.text_files import folded
from recipes.text_models import BARE_BERT
from recipes.training import Split, accuracy, summary, train
from torch import Tensor, nn
from transformers import AutoTokenizer

METHODS = (*LAYERS, "none")


def recipe(options: Options) -> dict[str, Any]:
    shared = {"method": "attentiondropout", "p": 0.1, "block_size": 4, "max_length": 128}
    shared["form"] = "paper" if options.model == BARE_BERT or options.data in text_data.TASKS else "default"
    if options.model == BARE_BERT:
        shape = {"tokenizer": "google-bert/bert-base-uncased", "layers": 6, "hidden_size": 768}
        return shared | shape | {"own_dropout": "off", "epochs": 1, "batch_size": 32, "learning_rate": 5e-5}
    if options.data in text_data.TASKS:
        own_dropout = "off" if options.method == "attentiondropout" else "replace"
        model = {"model": "FacebookAI/roberta-base", "method": "probdropblock", "own_dropout": own_dropout}
        return shared | model | {"epochs": 10, "batch_size": 32, "learning_rate": 1e-5}
    model = {"model": "distilbert/distilbert-base-uncased", "own_dropout": "elsewhere"}
    return shared | model | {"epochs": 3, "batch_size": 16, "learning_rate": 3e-5}


def parse_arguments(argv: list[str] | None) -> Options:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument_group("the data").add_argument
    add("data", help=f"a CSV file with a header, or one of {', '.join(text_data.TASKS)}")
    add("--text-column", help="its name in the header (default: text)")
    add("--label-column", help="its name in the header (default: label)")
    add("--labels", nargs="+", help="the labels that are allowed; by default, any that occurs twice")
    add("--encoding", help="of the file, if the one that is detected is wrong")
    add("--data-root", type=Path, help="a local copy of a task's repository on Hugging Face")
    add("--max-length", type=int, help="tokens, after which a text is cut")
    add = parser.add_argument_group("the model").add_argument
    add("--model", help=f"a name on Hugging Face, a folder, or {BARE_BERT}")
    add("--tokenizer", help="a name or a folder; by default the model's own")
    add("--layers", type=int, help=f"of {BARE_BERT}, and its heads")
    add("--hidden-size", type=int, help=f"of {BARE_BERT}")
    add(
        "--own-dropout",
        choices=("elsewhere", "keep", "off", "replace"),
        help="elsewhere keeps it except at the layer's sites; replace puts the layer in place of each",
    )
    add("--form", choices=("default", "paper"), help="paper: after blocks; ProbDropBlock sees whole planes")
    add("--attention", action="store_true", help="drop attention probabilities with the layer too")
    add("--top", type=int, default=15, help="how many of the most attended tokens to print")
    add("--save", type=Path, help="a new folder for the last run's model, which loads without structdrop")
    add_shared(parser, METHODS)
    options = parser.parse_args(argv)
    unused = (
        ["labels", "encoding", "text_column", "label_column"]
        if options.data in text_data.TASKS
        else ["data_root"]
    )
    for name in unused + ([] if options.model == BARE_BERT else ["layers", "hidden_size"]):
        if getattr(options, name) is not None:
            parser.error(f"{flag(name)} does not go with this model on {options.data}; leave it out")
    complete(parser, options, recipe(options) | {"text_column": "text", "label_column": "label"})
    if options.attention and options.method in ("attentiondropout", "none"):
        parser.error(f"--attention does not go with --method {options.method}; choose another method")
    if options.own_dropout == "replace" and options.method == "attentiondropout":
        parser.error("--own-dropout replace does not go with --method attentiondropout; use off")
    if folded(options.text_column) == folded(options.label_column):
        parser.error(f"--text-column and --label-column are both {options.text_column!r}; name two columns")
    return options


@torch.no_grad()
def attended_tokens(model: nn.Module, data: Split, tokenizer: Any, options: Options) -> list[str]:
    """Each token's mean coefficient over layers and texts, where 1 is an even share, from the highest."""
    inputs_seen: list[tuple[Any, Tensor]] = []

    def collect(block: nn.Module, _: Any, output: Any) -> None:
        inputs_seen.append((block.structdrop, output[0] if isinstance(output, tuple) else output))

    hooks = [
        block.register_forward_hook(collect) for block in model.modules() if hasattr(block, "structdrop")
    ]
    special = torch.tensor(tokenizer.all_special_ids, device=options.device)
    shares = defaultdict(list)
    for inputs, _ in data.batches(options, range(len(data.samples))):
        inputs_seen.clear()
        model(**inputs)
        words = ~torch.isin(inputs["input_ids"], special)
        mean = torch.stack([layer.attention(x, words) for layer, x in inputs_seen]).mean(0)
        relative = mean * words.sum(1, keepdim=True)
        for token, share in zip(inputs["input_ids"][words].tolist(), relative[words].tolist(), strict=True):
            shares[token].append(share)
    for hook in hooks:
        hook.remove()
    ranked = sorted(
        ((sum(seen) / len(seen), len(seen), token) for token, seen in shares.items()), reverse=True
    )
    return [
        f"{share:8.2f}  {tokenizer.decode([token]).strip():<20} seen {count}"
        for share, count, token in ranked[: options.top]
    ]


def run(options: Options, texts: text_data.Texts) -> float:
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.tokenizer or options.model)
        training, test = (text_data.tokenized(part, tokenizer, options.max_length) for part in texts[:2])
        training = training.some(options.train_size)
        model = text_models.build(options, tokenizer, texts.classes)
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot tune {options.model}: {error}")
    train(model, training, options)
    score = accuracy(model, test, options)
    if options.method == "attentiondropout":
        ranks.say("most attended tokens of the held-out texts (1.00 is an even share):")
        ranks.say(*attended_tokens(model, test.some(min(len(texts.test), 2000)), tokenizer, options))
    if options.save and ranks.RANK == 0:
        text_models.save(model, tokenizer, options)
    return score


def main(argv: list[str] | None = None) -> None:
    options = parse_arguments(argv)
    with ranks.joined(options.device):
        try:
            if options.save:
                text_models.check_vacant(options.save)
            with ranks.one_at_first():
                texts = text_data.load(options)
            options.classes = texts.classes
            for each in each_run(options):
                checkpoints.check(each, splits_data=options.data not in text_data.TASKS)
        except (OSError, ValueError) as error:
            sys.exit(f"cannot use {options.data}: {error}")
        count = options.train_size or len(texts.train)
        ranks.say(f"{count} texts to train on and {len(texts.test)} held out, in the classes {texts.classes}")
        scores = [run(each, texts) for each in each_run(options)]
        ranks.say(f"held-out accuracy with {options.method}: {summary(scores)}")


if __name__ == "__main__":
    main()
