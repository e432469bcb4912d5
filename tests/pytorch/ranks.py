"""What each process of test_distributed.py does. It runs the checks, and saves what it saw in a folder."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import structdrop as sd
from tests.pytorch import dtensors, parallel_models
from tests.support.every_layer import EveryLayer, Network, batch

STEPS = 4
CHECKS = {
    name: check
    for module in (dtensors, parallel_models)
    for name, check in vars(module).items()
    if name.startswith("check_")
}


def shard(network):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(network.layers["AttentionDropout"].layer, mesh=mesh)
    return fully_shard(network, mesh=mesh)


def train(wrap, ranks):
    """The weights after a ramp from `p == 0`, with the gradients of `ranks` averaged in this process."""
    torch.manual_seed(0)
    network = Network()
    model = wrap(network)
    optimizer, schedule = torch.optim.SGD(model.parameters(), 0.5), sd.LinearSchedule(model, STEPS - 2)
    for step in range(STEPS):
        optimizer.zero_grad()
        for rank in ranks:
            torch.manual_seed(100 * step + rank)
            (model(batch(torch.randn)) / len(ranks)).backward()
        optimizer.step()
        schedule.step()
    weights = network.state_dict()
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in weights.items()}


def outputs(seed):
    torch.manual_seed(seed)
    return EveryLayer()(batch(torch.ones))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    seen = {
        "DDP": train(DistributedDataParallel, [rank]),
        "FSDP2": train(shard, [rank]),
        "one seed": outputs(0),
        "own seed": outputs(rank),
    }
    for name, check in CHECKS.items():
        check()
        seen.setdefault("passed", []).append(name)
    torch.save(seen, f"{sys.argv[1]}/{rank}.pt")
    dist.destroy_process_group()
