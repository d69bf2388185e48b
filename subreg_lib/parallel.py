"""Sharing work among processes: those that torchrun or `accelerate launch` started, or those that `spawn` does."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from datetime import timedelta
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
lazy import cloudpickle

from subreg_lib.checks import check_range


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def spawned() -> bool:
    return "SUBREG_MEETING_POINT" in os.environ


def own_device() -> torch.device:
    """A GPU for each of a machine's processes, as far as they go round."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    local = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    return torch.device("cuda", local % torch.cuda.device_count())


def join() -> None:
    """Connect the processes, unless the user's own code has."""
    if count() > 1 and not dist.is_initialized():
        nccl = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # it cannot share a GPU
        # Shares of an evaluation can end hours apart, and the default timeout is minutes.
        backend, where = "cpu:gloo,cuda:nccl" if nccl else "gloo", os.environ.get("SUBREG_MEETING_POINT")
        dist.init_process_group(backend, where, timedelta(days=1), count(), rank())


def gather[T](value: T) -> list[T]:
    """Every process's value. Each waits here for the others."""
    join()
    values = [value] * count()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def my_share[T](items: Sequence[T]) -> Sequence[T]:
    return items[rank() :: count()]


def collect[T](results: list[T]) -> list[T]:
    """Given this process's results for `my_share(items)`, everyone's, in the items' order."""
    shares = gather(results)
    return [shares[i % len(shares)][i // len(shares)] for i in range(sum(map(len, shares)))]


def spawn[T](work: Callable[[nn.Module], T], model: nn.Module, processes: int) -> list[T]:
    """`work(model)` in each of this many new processes, a GPU each. One process is this one, as is a torchrun job's."""
    if processes == 1 or count() > 1:
        return [work(model)]
    check_range("processes", processes, 1, torch.cuda.device_count() or float("inf"))
    job = cloudpickle.dumps((work, model))  # unlike pickle, it can send a loss that a notebook's cell defined
    threads = max(1, torch.get_num_threads() // processes)
    with TemporaryDirectory() as private, ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        place = {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes, "SUBREG_MEETING_POINT": f"file://{private}/s"}
        jobs = [pool.submit(_work, job, place | {"RANK": n, "LOCAL_RANK": n}, threads) for n in range(processes)]
        try:
            for ended in wait(jobs, return_when=FIRST_EXCEPTION).done:
                ended.result()
        except BaseException:  # the others would wait for this one for ever; a notebook's stop button also ends here
            pool.kill_workers()
            raise
        return [one.result() for one in jobs]


def _work(job: bytes, place: dict[str, Any], threads: int) -> Any:
    os.environ |= {name: str(value) for name, value in place.items()}
    torch.set_num_threads(threads)
    join()  # first, so that no process can finish early and be given a second share
    work, model = cloudpickle.loads(job)
    result = work(model.to(own_device()))
    dist.destroy_process_group()
    return result
