"""The text classifiers: a pretrained encoder, or the Attention Dropout paper's BERT."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, BertConfig

import structdrop as sd

from .options import Options, make_layer

BARE_BERT = "bert-without-positions"
# What `save_pretrained` writes or removes, for a model or for its tokenizer.
SAVED_FILES = ("config.json", "*.safetensors", "pytorch_model*.bin", "tokenizer*.json", "vocab.*")


def build(options: Options, tokenizer: Any, classes: list[str]) -> nn.Module:
    torch.manual_seed(options.seed)
    head = {
        "id2label": dict(enumerate(classes)),
        "label2id": {name: index for index, name in enumerate(classes)},
        "problem_type": "single_label_classification",
    }
    if options.model == BARE_BERT:
        model = _bare_bert(options, tokenizer, head)
    else:
        # With mismatched sizes ignored, a model that was tuned before gets a new head.
        model = AutoModelForSequenceClassification.from_pretrained(
            options.model, **head, ignore_mismatched_sizes=True, dtype=torch.float32
        )
    if options.own_dropout in ("off", "replace"):
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
    if options.method != "none":
        _attach(model, options)
    return model.to(options.device)


def _attach(model: Any, options: Options) -> None:
    as_in_paper = options.form == "paper"
    form = {"causal": False, "max_saliency": math.inf} if as_in_paper else {}
    layer = make_layer(options, model.config.hidden_size, **form)
    if options.own_dropout == "replace":
        sd.attach(model, layer, after=nn.Dropout, attention=True)
    else:
        where, replace = "block" if as_in_paper else None, options.own_dropout != "keep"
        sd.attach(model, layer, where=where, attention=options.attention, replace=replace)


def check_vacant(folder: Path) -> None:
    """Raise if saving a model there would overwrite another."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--save {folder} is a file; pass a new folder")
    if found := [path.name for pattern in SAVED_FILES for path in folder.glob(pattern)]:
        raise ValueError(
            f"--save {folder} holds a model's {found[0]}, which would be lost; pass a new folder"
        )


def save(model: Any, tokenizer: Any, options: Options) -> None:
    """Without the layers, so that it loads without structdrop."""
    check_vacant(options.save)  # another run may have saved there during this one
    if options.method != "none":
        sd.detach(model)
    model.save_pretrained(options.save)
    tokenizer.save_pretrained(options.save)


def _bare_bert(options: Options, tokenizer: Any, head: dict[str, Any]) -> Any:
    """New weights, as many heads as layers, and position and segment embeddings that stay at zero."""
    config = BertConfig(
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        hidden_size=options.hidden_size,
        intermediate_size=4 * options.hidden_size,
        num_hidden_layers=options.layers,
        num_attention_heads=options.layers,
        **head,
    )
    model = AutoModelForSequenceClassification.from_config(config)
    for table in (model.bert.embeddings.position_embeddings, model.bert.embeddings.token_type_embeddings):
        table.weight.requires_grad_(False).zero_()
    return model
