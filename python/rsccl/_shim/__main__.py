"""`python -m rsccl._shim CACHE TORCH...` adds shims to this copy of the package. Builds run it."""

import argparse
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rsccl._shim import cache
from rsccl._shim.compiler import PREBUILT, BuildError, Torch

# Each takes about 2 GB of memory.
MOST_JOBS = 4


def add(torch: Torch, folder: Path) -> None:
    shim = cache.obtain(torch, folder)
    PREBUILT.mkdir(exist_ok=True)
    # Writing into the old file would crash the processes that have it loaded.
    (PREBUILT / shim.name).unlink(missing_ok=True)
    shutil.copy(shim, PREBUILT)


parser = argparse.ArgumentParser()
parser.add_argument("cache", type=Path, help="keeps shims for the next build")
parser.add_argument("torches", type=Path, nargs="+", help="package folders of torch")
args = parser.parse_args()
with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_JOBS)) as pool:
    try:
        list(pool.map(lambda folder: add(Torch.at(folder.absolute()), args.cache), args.torches))
    except BuildError as error:
        sys.exit(f"rsccl could not compile a shim: {error}")
