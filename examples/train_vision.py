"""Trains a small ResNet on scikit-learn's handwritten digits, with and without a scheduled ProbDropBlock.

Under `torchrun --standalone --nproc-per-node 2`, the processes split each batch between them.
"""

import argparse
import math
import os
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import tqdm

import structdrop as sd

BATCH = 64
RANK, LOCAL_RANK = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
RANKS = int(os.environ.get("WORLD_SIZE", 1))
Split = tuple[Tensor, Tensor]


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = (
            nn.Identity() if (inputs, stride) == (outputs, 1) else convolution(inputs, outputs, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def small_resnet(p: float, block_size: int) -> nn.Module:
    layers = [convolution(1, 16, 3, 1), nn.ReLU()]
    for shape in [(16, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2)]:
        layers.append(ResidualBlock(*shape))
        if p:
            layers.append(sd.ProbDropBlock(p, block_size))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def digits(device: torch.device) -> tuple[Split, Split]:
    """The 1,797 images, enlarged from 8x8 to 16x16, split in two halves."""
    data = load_digits()
    images = F.interpolate(torch.tensor(data.images / 16).float()[:, None], scale_factor=2, mode="bilinear")
    images, labels = images.to(device), torch.tensor(data.target, device=device)
    train, test = train_test_split(range(len(labels)), test_size=0.5, stratify=data.target, random_state=0)
    return (images[train], labels[train]), (images[test], labels[test])


def train(name: str, model: nn.Module, data: Split, epochs: int, scheduled: bool, seed: int) -> float:
    """Returns the median time of a step, in seconds."""
    images, labels = data
    batches = math.ceil(len(labels) / BATCH)
    steps = epochs * batches
    if RANKS > 1:
        model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(seed + RANK)  # with one seed, every rank would draw the same masks
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    learning_rate = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    schedule = sd.LinearSchedule(model, steps) if scheduled else None
    shuffling = torch.Generator().manual_seed(seed)  # its own, so that both networks see the same batches
    times = []
    for _ in (progress := tqdm(range(epochs), desc=f"{name:<14}", unit="epoch", disable=RANK > 0)):
        for shared in torch.randperm(len(labels), generator=shuffling).tensor_split(batches):
            batch = shared[RANK::RANKS]
            start = time.perf_counter()
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            learning_rate.step()
            if schedule:
                schedule.step()
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)  # item() also waits for a GPU
            times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.no_grad()
def accuracy(model: nn.Module, data: Split) -> float:
    images, labels = data
    return (model.eval()(images).argmax(1) == labels).float().mean().item()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--epochs", type=int, default=30, help="for each of the two networks")
    parser.add_argument(
        "--p", type=float, default=0.1, help="the share of a map dropped at the end of the ramp"
    )
    parser.add_argument("--block-size", type=int, default=3, help="the side of a block")
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the batches and the masks")
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to train"
    )
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error(f"--epochs is {arguments.epochs}; use 1 or more")
    try:
        sd.ProbDropBlock(arguments.p, arguments.block_size)
        torch.zeros(1, device=arguments.device)
    except (ValueError, RuntimeError, AssertionError) as error:
        parser.error(str(error))
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device = torch.device(arguments.device)
    if RANKS > 1:
        if device.type == "cuda":
            torch.cuda.set_device(LOCAL_RANK)
        dist.init_process_group(dist.get_default_backend_for_device(device))
    train_data, test_data = digits(device)
    if RANK == 0:
        print(f"backend: {sd.backend_for(train_data[0])}, processes: {RANKS}")
    rows = [f"{'':<14}{'test accuracy':>14}{'step time':>12}"]
    for name, p in [("no dropout", 0.0), ("ProbDropBlock", arguments.p)]:
        torch.manual_seed(arguments.seed)
        model = small_resnet(p, arguments.block_size).to(device, memory_format=torch.channels_last)
        seconds = train(name, model, train_data, arguments.epochs, p > 0, arguments.seed)
        rows.append(f"{name:<14}{accuracy(model, test_data):>14.1%}{seconds * 1e3:>9.1f} ms")
    if RANK == 0:
        print(*rows, sep="\n")
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
