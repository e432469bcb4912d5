"""Trains a translator on two aligned text files, with a layer after each block, and scores it by BLEU."""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from recipes import checkpoints, parallel_text, ranks, text_models, translator
from recipes.options import Options, add_shared, complete, each_run
from recipes.parallel_text import Corpus, Pair
from recipes.training import Split, autocast, train
from sacrebleu import BLEU
from torch import Tensor
from tqdm import tqdm

METHODS = ("none", "dropout", "batchdropblock", "dropblock", "probdropblock")
RECIPE = {
    "method": "probdropblock",
    "p": 0.1,
    "block_size": 4,
    "epochs": 50,
    "batch_size": 128,
    "learning_rate": 5e-4,
}
WEIGHT_DECAY, LABEL_SMOOTHING = 1e-4, 0.1
IGNORED = -100  # the label of padding


def parse_arguments(argv: list[str] | None) -> Options:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument_group("the data").add_argument
    add("source", type=Path, help="a file with a sentence on each line")
    add("target", type=Path, help="a file with their translations, line by line")
    add("--test", type=Path, nargs=2, metavar=("SOURCE", "TARGET"), help="default: 1 pair in 20 is held out")
    add("--encoding", help="of the files, if the one that is detected is wrong")
    add("--vocabulary", type=int, default=10_000, help="the most tokens, of both languages together")
    add("--max-length", type=int, default=128, help="tokens, after which a sentence is cut")
    add = parser.add_argument_group("the model").add_argument
    add("--layers", type=int, default=6, help="of the encoder, and of the decoder")
    add("--hidden-size", type=int, default=512, help="a multiple of --heads")
    add("--heads", type=int, default=4, help="of each attention")
    add("--own-dropout", choices=("keep", "off"), default="keep", help=f"it is {translator.OWN_DROPOUT}")
    add("--beams", type=int, default=5, help="of the search for each translation")
    add("--save", type=Path, help="a new folder for the last run's model, which loads without structdrop")
    add_shared(parser, METHODS)
    options = parser.parse_args(argv)
    complete(parser, options, RECIPE)
    if options.hidden_size % options.heads:
        parser.error(f"--hidden-size is {options.hidden_size}; use a multiple of the {options.heads} heads")
    return options


def encoded(tokenizer: Any, length: int, sentences: list[str]) -> Any:
    return tokenizer(sentences, padding=True, truncation=True, max_length=length, return_tensors="pt")


def collate(tokenizer: Any, length: int, pairs: list[Pair]) -> tuple[Any, Tensor]:
    """The decoder is given each translation one token late, and must predict the next."""
    inputs, targets = (encoded(tokenizer, length, list(side)) for side in zip(*pairs, strict=True))
    inputs["decoder_input_ids"] = F.pad(targets.input_ids[:, :-1], (1, 0), value=tokenizer.bos_token_id)
    inputs["decoder_attention_mask"] = targets.attention_mask
    return inputs, targets.input_ids.masked_fill(targets.attention_mask == 0, IGNORED)


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED, label_smoothing=LABEL_SMOOTHING
    )


def translations(model: Any, tokenizer: Any, sentences: list[str], options: Options) -> list[str]:
    """The processes share out the sentences. Each batch has some of like length, so that it pads little."""
    model.eval()
    ours = sorted(dict.fromkeys(sentences), key=len)[ranks.RANK :: ranks.RANKS]
    size, found = options.batch_size // ranks.RANKS, {}
    for start in tqdm(range(0, len(ours), size), "translating", unit="batch", disable=ranks.RANK > 0):
        batch = ours[start : start + size]
        inputs = encoded(tokenizer, options.max_length, batch).to(options.device)
        longest = min(2 * inputs.input_ids.size(1) + 10, options.max_length)
        with autocast(options):
            tokens = model.generate(**inputs, num_beams=options.beams, max_new_tokens=longest)
        found.update(zip(batch, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True))
    found = ranks.merged(found)
    return [found[sentence].strip() for sentence in sentences]


def run(options: Options, training: Split, corpus: Corpus, tokenizer: Any, bleu: BLEU) -> float:
    model = translator.build(options, tokenizer)
    train(model, training, options, WEIGHT_DECAY, token_loss)
    sources, references = map(list, zip(*corpus.test, strict=True))
    ours = translations(model, tokenizer, sources, options)
    for index in range(min(len(ours), 3)):
        ranks.say(
            f"   source: {sources[index]}", f"reference: {references[index]}", f"    model: {ours[index]}"
        )
    if options.save and ranks.RANK == 0:
        text_models.save(model, tokenizer, options)
    return bleu.corpus_score(ours, [references]).score


def main(argv: list[str] | None = None) -> None:
    options = parse_arguments(argv)
    with ranks.joined(options.device):
        try:
            if options.save:
                text_models.check_vacant(options.save)
            corpus = parallel_text.load(options)
            tokenizer = translator.learn_vocabulary(corpus.train, options.vocabulary)
            training = Split(corpus.train, partial(collate, tokenizer, options.max_length))
            training = training.some(options.train_size)
            options.classes = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
            for each in each_run(options):
                checkpoints.check(each)
            if options.save:
                options.save.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            sys.exit(f"cannot train on {options.source} and {options.target}: {error}")
        ranks.say(f"{len(training.samples)} pairs to train on and {len(corpus.test)} to test")
        if corpus.left_out:
            ranks.say(f"{corpus.left_out} left out: a side is empty, or the source is among those tested")
        bleu = BLEU()
        sources, references = map(list, zip(*corpus.test, strict=True))
        copied = bleu.corpus_score(sources, [references]).score
        scores = [run(each, training, corpus, tokenizer, bleu) for each in each_run(options)]
        spread = f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else ""
        ranks.say(
            f"BLEU of a copy of the source: {copied:.2f}",
            f"BLEU with {options.method}: {statistics.mean(scores):.2f}{spread} ({bleu.get_signature()})",
        )


if __name__ == "__main__":
    main()
