"""Runs a program on two processes, which talk over loopback."""

from tests.support.processes import python


def torchrun(*arguments):
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous)
    return python(*launcher, *arguments, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
