"""The translation model and its vocabulary. Both are learned from the training pairs alone."""

import math
from itertools import chain
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import nn
from transformers import BartConfig, BartForConditionalGeneration, PreTrainedTokenizerFast

import structdrop as sd

from .options import Options, make_layer
from .parallel_text import Pair

START, PAD, END = SPECIAL_TOKENS = ("<s>", "<pad>", "</s>")
OWN_DROPOUT = 0.3


def learn_vocabulary(pairs: list[Pair], size: int) -> Any:
    """Byte-pair encoding, as RoBERTa has, shared by both languages."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(chain.from_iterable(pairs), trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {END}", special_tokens=[(END, tokenizer.token_to_id(END))]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=START, pad_token=PAD, eos_token=END)


def build(options: Options, tokenizer: Any) -> nn.Module:
    """With new weights. BART's layers are RoBERTa's, and its decoder's also attend to the encoder."""
    torch.manual_seed(options.seed)
    half = {"layers": options.layers, "attention_heads": options.heads, "ffn_dim": 2 * options.hidden_size}
    config = BartConfig(
        vocab_size=len(tokenizer),
        d_model=options.hidden_size,
        init_std=options.hidden_size**-0.5,  # with BART's 0.02, a narrow model long ignores its source
        max_position_embeddings=options.max_length + 1,
        dropout=OWN_DROPOUT if options.own_dropout == "keep" else 0.0,
        bos_token_id=tokenizer.bos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        decoder_start_token_id=tokenizer.bos_token_id,
        forced_eos_token_id=None,
        **{f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in half.items()},
    )
    model = BartForConditionalGeneration(config)
    if options.method != "none":
        # In the paper's form a token's mask depends on later tokens, which would tell the decoder the answer.
        for side, causal in [("encoder", False), ("decoder", True)]:
            layer = make_layer(options, causal=causal, max_saliency=math.inf)
            sd.attach(model, layer, after=f"model.{side}.layers.*", where="block")
    return model.to(options.device)
