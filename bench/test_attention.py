"""`fused.attention` beside torch's attention with dropout: time, and what it keeps for backward.

A CPU runs float32, and a GPU bfloat16. There are 12 heads of 64, interleaved as a projection leaves them.
"""

import math
import platform
import resource
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import structdrop as sd

from .memory import is_not_among, peak_bytes, resident_bytes, saved_bytes

HEADS, HEAD, P = 12, 64, 0.1
TORCH, PLAIN_STEPS = "torch, dropout_p=0.1", "ProbDropBlock, plain steps"
NO_DROPOUT = "torch, no dropout"

_KERNELS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION}
_DROPOUTS = {f"dropout_p={P}": P, "no dropout": 0.0}

_LENGTHS = (128, 512, 2048)
_TOKENS = {"cpu": 2048, "cuda": 16384}  # in a batch
_DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
_ROUNDS = 9
_ROBERTA = "FacebookAI/roberta-base"
_LONG = 8192

Attention = Callable[..., Tensor]  # of the query, the key and the value
Round = dict[str, tuple[float, int]]  # each contender's seconds and page faults


def _plain_steps(layer: Callable[[Tensor], Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return layer(((query * HEAD**-0.5) @ key.mT).softmax(3)) @ value


def _contenders() -> dict[str, Attention]:
    blocks = {kind.__name__: kind(P, layout=sd.AttentionMap()) for kind in (sd.ProbDropBlock, sd.DropBlock)}
    blocks["BatchDropBlock"] = sd.BatchDropBlock(P, layout=sd.AttentionMap())
    return {
        TORCH: partial(scaled_dot_product_attention, dropout_p=P),
        NO_DROPOUT: scaled_dot_product_attention,
        PLAIN_STEPS: partial(_plain_steps, blocks["ProbDropBlock"]),
        **{name: partial(sd.fused.attention, layer) for name, layer in blocks.items()},
        "Dropout": partial(sd.fused.attention, sd.Dropout(P)),
    }


def _on_kernel(kernel: SDPBackend, dropout_p: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(kernel):
        return scaled_dot_product_attention(query, key, value, dropout_p=dropout_p)


def _named_kernels(tensors: list[Tensor]) -> dict[str, Attention]:
    """torch's GPU kernels by name, since its own choice varies by release. One that fails is left out."""
    found: dict[str, Attention] = {}
    for (name, kernel), (dropout, p) in product(_KERNELS.items(), _DROPOUTS.items()):
        attention = partial(_on_kernel, kernel, p)
        try:
            _forward_and_backward(attention, tensors)
        except RuntimeError as error:
            warnings.warn(f"{name}, {dropout} is left out: {error}", stacklevel=1)
        else:
            found[f"{name}, {dropout}"] = attention
    return found


def _tensors(samples: int, length: int, device: str) -> list[Tensor]:
    """The query, the key, the value, and the output's gradient."""
    tensors = [
        torch.randn(samples, length, HEADS, HEAD, dtype=_DTYPES[device], device=device) for _ in range(4)
    ]
    return [each.transpose(1, 2).requires_grad_(i < 3) for i, each in enumerate(tensors)]


def _forward_and_backward(attention: Attention, tensors: list[Tensor]) -> None:
    *inputs, d_out = tensors
    torch.autograd.grad(attention(*inputs), inputs, d_out)


def _seconds_and_faults(step: Callable[[], None], device: str) -> tuple[float, int]:
    """Calls queue behind each other on a GPU, as they do in training."""
    calls = 10 if device == "cuda" else 1
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    start = time.perf_counter()
    for _ in range(calls):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults


def _rounds(
    config: pytest.Config, contenders: dict[str, Attention], tensors: list[Tensor], device: str
) -> list[Round]:
    """Each round times every contender. There are none if timing is off, but each contender still runs."""
    steps = {name: partial(_forward_and_backward, each, tensors) for name, each in contenders.items()}
    _, *rounds = (
        {name: _seconds_and_faults(step, device) for name, step in steps.items()}
        for _ in range(1 if config.getoption("benchmark_disable") else 1 + _ROUNDS)
    )
    return rounds


def _times_over(rounds: list[Round], name: str, other: str) -> float:
    """The median of the ratios within a round."""
    return round(statistics.median(each[name][0] / each[other][0] for each in rounds), 3)


@pytest.mark.parametrize("length", _LENGTHS)
def test_speed(pytestconfig: pytest.Config, record: Any, device: str, length: int) -> None:
    samples, contenders = _TOKENS[device] // length, _contenders()
    tensors = _tensors(samples, length, device)
    if device == "cuda":
        contenders |= _named_kernels(tensors)
    if not (rounds := _rounds(pytestconfig, contenders, tensors, device)):
        return
    for name, attention in contenders.items():
        seconds, faults = zip(*(each[name] for each in rounds), strict=True)
        record(
            "attention",
            f"{samples} x {length}",
            name,
            median_ms=round(1e3 * statistics.median(seconds), 3),
            times_torch=_times_over(rounds, name, TORCH),
            times_plain_steps=_times_over(rounds, name, PLAIN_STEPS),
            page_faults=statistics.median(faults),
            saved_bits=round(_saved_bits(attention, tensors), 2),
        )


def test_causal_speed(pytestconfig: pytest.Config, record: Any, device: str) -> None:
    """On a CPU, ProbDropBlock's target is 1.25 times the time of torch's attention with no dropout."""
    length = _LENGTHS[-1]
    samples, plain = _TOKENS[device] // length, _contenders()
    contenders: dict[str, Attention] = {
        name: partial(plain[name], is_causal=True)
        for name in (NO_DROPOUT, TORCH, "ProbDropBlock", "DropBlock")
    }
    visible = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    contenders["ProbDropBlock, with a boolean mask"] = partial(plain["ProbDropBlock"], attn_mask=visible)
    if not (rounds := _rounds(pytestconfig, contenders, _tensors(samples, length, device), device)):
        return
    for name in contenders:
        record(
            "causal attention",
            f"{samples} x {length}",
            name,
            median_ms=round(1e3 * statistics.median(each[name][0] for each in rounds), 3),
            times_torch=_times_over(rounds, name, NO_DROPOUT),
        )


def _saved_bits(attention: Attention, tensors: list[Tensor]) -> float:
    """For each probability, in tensors other than the inputs, the output, and copies of those."""
    query, key, value, _ = tensors
    size = saved_bytes(
        lambda: attention(query, key, value),
        lambda each: each.numel() != query.numel() or not each.is_floating_point(),
    )
    return 8 * size / (query.shape[:3].numel() * key.shape[2])


@pytest.mark.parametrize("contender", [NO_DROPOUT, "ProbDropBlock", "DropBlock"])
def test_peak_memory_of_a_long_sequence(record: Any, device: str, contender: str) -> None:
    """With the inputs and the gradients. On a CPU it is a new process's growth, so C++ buffers count."""
    if device == "cuda":
        peak = peak_bytes(
            lambda: _forward_and_backward(_contenders()[contender], _tensors(1, _LONG, device)), device
        )
    elif platform.system() == "Linux":
        command = [sys.executable, "-m", __name__, contender]
        peak = int(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    else:
        pytest.skip("a process's peak is read from Linux's /proc")
    record("attention peak", f"1 x {_LONG}", contender, peak_bytes=peak)


def test_what_roberta_keeps(record: Any, device: str) -> None:
    """For backward, beside its weights. The plain model has no attention dropout, and so is fused."""
    from transformers import RobertaConfig, RobertaModel

    config = RobertaConfig(max_position_embeddings=514, attention_probs_dropout_prob=0.0)
    model = RobertaModel(config).to(device, _DTYPES[device])
    tokens = torch.randint(3, 1000, (1, 512), device=device)

    def kept(**options: bool) -> int:
        return saved_bytes(lambda: model(tokens, **options), is_not_among(model.parameters()))

    plain = kept()
    sd.attach(model, sd.ProbDropBlock(P), after=[], attention=True)
    for name, size in {
        "Plain": plain,
        "attention=True": kept(),
        "The same, with output_attentions": kept(output_attentions=True),
    }.items():
        record("RoBERTa keeps", "1 x 512", name, saved_bytes=size, times_plain_model=round(size / plain, 3))


@pytest.mark.parametrize("length", [128, 512])
def test_mass_dropped_in_pretrained_roberta(record: Any, device: str, length: int) -> None:
    """On 2,048 tokens of English from Python's own help, with the layer on the attention alone."""
    from transformers import AutoModel, AutoTokenizer

    try:
        model = AutoModel.from_pretrained(_ROBERTA, hidden_dropout_prob=0.0).to(device).train()
        tokenizer = AutoTokenizer.from_pretrained(_ROBERTA)
    except OSError:
        pytest.skip(f"{_ROBERTA} cannot be downloaded")
    text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "exceptions")).split())
    chunks = tokenizer(text, max_length=length, truncation=True, return_overflowing_tokens=True)["input_ids"]
    tokens = torch.tensor(chunks[: 2048 // length], device=device)
    layers = {
        f"ProbDropBlock({P})": sd.ProbDropBlock(P),
        "The same, in the paper's form": sd.ProbDropBlock(P, causal=False, max_saliency=math.inf),
        f"DropBlock({P})": sd.DropBlock(P),
    }
    for name, layer in layers.items():
        sd.attach(model, layer, after=[], attention=True)
        torch.manual_seed(0)
        with torch.no_grad(), sd.monitor(model) as report:
            model(tokens)
        dropped, mass, _ = (round(statistics.mean(each), 4) for each in zip(*report.values(), strict=True))
        record("RoBERTa mass", f"{length} tokens", name, dropped=dropped, mass_dropped=mass)
        sd.detach(model)


if __name__ == "__main__":
    measured = _contenders()[sys.argv[1]]
    _forward_and_backward(measured, _tensors(1, 32, "cpu"))
    before = resident_bytes("VmRSS")
    _forward_and_backward(measured, _tensors(1, _LONG, "cpu"))
    print(resident_bytes("VmHWM") - before)
