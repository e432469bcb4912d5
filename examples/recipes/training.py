"""The training loop of every recipe."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, Subset
from tqdm import tqdm

import structdrop as sd

from . import checkpoints
from .options import Options, title
from .ranks import RANK, RANKS, share_buffers

# A layer vector starts from noise, so it needs larger steps than pretrained weights do.
VECTOR_LEARNING_RATE = 1e-3
WARM_UP = 0.06  # of the steps, after which the learning rate falls linearly to 0


class Split(NamedTuple):
    samples: Any  # a map-style data set
    collate: Callable[[list[Any]], tuple[Any, Tensor]] | None = None  # gives a batch's inputs and labels

    def some(self, count: int | None) -> "Split":
        """A random part, the same one each time."""
        if count is None:
            return self
        if count > len(self.samples):
            raise ValueError(f"--train-size is {count}, but there are only {len(self.samples)} samples")
        order = torch.randperm(len(self.samples), generator=torch.Generator().manual_seed(0))
        return self._replace(samples=Subset(self.samples, order[:count].tolist()))

    def batches(self, options: Options, order: Sequence[int]) -> Iterator[tuple[Any, Tensor]]:
        size, workers = options.batch_size // RANKS, options.workers
        loader = DataLoader(self.samples, size, sampler=order, collate_fn=self.collate, num_workers=workers)
        return ((inputs.to(options.device), labels.to(options.device)) for inputs, labels in loader)


Loss = Callable[[Tensor, Tensor], Tensor]  # of the logits and the labels


def train(
    model: nn.Module, data: Split, options: Options, weight_decay: float = 0.01, loss_of: Loss | None = None
) -> None:
    for _ in training_steps(model, data, options, weight_decay, loss_of):
        pass


def in_turns(runs: list[Iterator[float]], device: str) -> list[list[float]]:
    """Take a step of each run in turn, so that a busy machine slows all alike. Returns each one's step times.

    Each run keeps its own random state, and so ends as it would alone.
    """
    generators = [torch.default_generator]
    if (place := torch.empty(0, device=device).device).type == "cuda":
        generators.append(torch.cuda.default_generators[place.index])

    def with_own_state(run: Iterator[float]) -> Iterator[float]:
        for seconds in run:
            states = [generator.get_state() for generator in generators]
            yield seconds
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    turns = list(zip_longest(*map(with_own_state, runs)))  # resumed runs may differ in length
    return [[turn[index] for turn in turns if turn[index] is not None] for index in range(len(runs))]


def training_steps(
    model: nn.Module, data: Split, options: Options, weight_decay: float, loss_of: Loss | None = None
) -> Iterator[float]:
    """Trains as it is iterated over, and yields the time of each step in seconds."""
    sampler = DistributedSampler(data.samples, RANKS, RANK, seed=options.seed * options.epochs)
    size = options.batch_size // RANKS
    batches = max(len(sampler) // size, 1)  # a last, short one is left out
    steps = options.epochs * batches

    optimizer = torch.optim.AdamW(
        _groups(model), options.learning_rate, weight_decay=weight_decay, fused=True
    )
    scaler = torch.amp.GradScaler(torch.device(options.device).type, enabled=options.precision == "float16")
    parts = {"model": model, "optimizer": optimizer, "scaler": scaler}
    done = checkpoints.load(options, parts)
    schedules = _schedules(model, optimizer, options, steps, done * batches)
    parallel = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model

    model.train()
    name = f"{title(options.method)}, seed {options.seed}"
    with tqdm(desc=name, total=steps, initial=done * batches, unit="step", disable=RANK > 0) as progress:
        for epoch in range(done, options.epochs):
            sampler.set_epoch(epoch)
            # With one seed, all ranks would draw the same masks. With one an epoch, resuming repeats them.
            torch.manual_seed(hash((options.seed, epoch, RANK)))
            for inputs, labels in data.batches(options, list(sampler)[: batches * size]):
                start = time.perf_counter()
                with autocast(options):
                    loss = (loss_of or F.cross_entropy)(_logits(parallel, inputs), labels)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                for schedule in schedules:
                    schedule.step()
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)  # item() also waits for a GPU
                progress.update()
                yield time.perf_counter() - start
            checkpoints.save(options, parts, epoch + 1)


@torch.no_grad()
def accuracy(model: nn.Module, data: Split, options: Options) -> float:
    share_buffers(model.eval())
    hits = torch.zeros((), device=options.device)
    for inputs, labels in data.batches(options, range(RANK, len(data.samples), RANKS)):
        with autocast(options):
            hits += (_logits(model, inputs).argmax(1) == labels).sum()
    if RANKS > 1:
        dist.all_reduce(hits)
    return hits.item() / len(data.samples)


def summary(accuracies: list[float]) -> str:
    spread = f" ± {100 * statistics.stdev(accuracies):.2f}" if len(accuracies) > 1 else ""
    return f"{statistics.mean(accuracies):.1%}{spread}"


def _schedules(
    model: nn.Module, optimizer: torch.optim.Optimizer, options: Options, steps: int, done: int
) -> list[Any]:
    """Of the learning rate and of `p`, after `done` steps. Not saved, as a resumed run may have more data."""
    warm = math.ceil(WARM_UP * steps)
    schedules: list[Any] = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / warm, (steps - step) / (steps - warm + 1)), done - 1
        )
    ]
    if options.method != "none" and not options.fixed:
        has_room = round(options.cooldown * steps) < steps and steps > 1  # for a ramp before the cool-down
        ramp = sd.LinearSchedule(model, steps, cooldown=options.cooldown if has_room else 0)
        for _ in range(done):
            ramp.step()
        schedules.append(ramp)
    return schedules


def _groups(model: nn.Module) -> list[dict[str, Any]]:
    vectors = {layer.weight: None for layer in model.modules() if isinstance(layer, sd.AttentionDropout)}
    weights = [weight for weight in model.parameters() if weight not in vectors]
    return [{"params": weights}, {"params": list(vectors), "lr": VECTOR_LEARNING_RATE}]


def autocast(options: Options) -> AbstractContextManager[Any]:
    mixed = options.precision != "float32"
    dtype = getattr(torch, options.precision) if mixed else None
    return torch.autocast(torch.device(options.device).type, dtype, mixed)


def _logits(model: nn.Module, inputs: Any) -> Tensor:
    return model(inputs) if isinstance(inputs, Tensor) else model(**inputs).logits
