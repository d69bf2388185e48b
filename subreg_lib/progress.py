"""A progress bar for people, and a few plain lines for logs."""

import sys
import time
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from subreg_lib import parallel

LOG_SECONDS = 60


def watched() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if kernel := getattr(shell, "kernel", None):
        # JupyterLab lets a cell ask for input; papermill and nbval do not.
        return bool(kernel.get_parent().get("content", {}).get("allow_stdin"))
    return sys.stderr.isatty()


def progress[T](items: Iterable[T], label: str, total: int) -> Iterator[T]:
    if parallel.rank():
        yield from items
    elif watched():
        yield from tqdm(items, desc=label, total=total, delay=1)
    else:
        start = logged = time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            if (now := time.monotonic()) - logged > LOG_SECONDS:
                logged = now
                print(tqdm.format_meter(done, total, now - start, ncols=0, prefix=label), file=sys.stderr, flush=True)
