"""Sharing work among the processes that torchrun or `accelerate launch` started."""

import os
import subprocess
import sys
from collections.abc import Sequence
from datetime import timedelta

import torch
from accelerate import PartialState
from accelerate.utils import gather_object


def is_main_process() -> bool:
    return not int(os.environ.get("RANK", 0))


def join() -> PartialState:
    # With no GPU, Accelerate joins the processes only if it is told to use the CPU. Shares of an evaluation can end
    # hours apart, and the default timeout is minutes.
    return PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(days=1))


def my_share[T](items: Sequence[T]) -> Sequence[T]:
    group = join()
    return items[group.process_index :: group.num_processes]


def collect[T](results: list[T]) -> list[T]:
    """Given this process's results for `my_share(items)`, everyone's, in the items' order."""
    shares = gather_object([results])
    return [shares[i % len(shares)][i // len(shares)] for i in range(sum(map(len, shares)))]


def launch(processes: int, module: str, *arguments: str) -> None:
    """Run a module under torchrun on this machine, passing on its progress lines."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={processes}", "-m", module, *arguments]
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // processes))}
    log = []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | threads) as job:
        try:
            for line in job.stderr or ():
                log.append(line)
                if line.startswith(("training ", "evaluating ", "checking ")):
                    print(line, end="", file=sys.stderr)
        except KeyboardInterrupt:  # a notebook's stop button must stop the workers too
            job.terminate()
            raise
    if job.returncode:
        raise RuntimeError(f"One of the {processes} processes failed:\n{''.join(log)}")
