"""Under a torch that the wheel does not know, the shim is compiled once, on first use."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rsccl
from harness.commands import python, torchrun
from rsccl import _native
from rsccl._extension import SHIM
from rsccl._shim.compiler import Torch, identity

TORCH = Path(torch.__file__).parent
SUM = """
import torch, torch.distributed as dist
dist.init_process_group("rsccl")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
assert total.item() == 3
dist.destroy_process_group()
"""
# Forks ranks that all ask at once. Each prints the digest of the file that it got, or its error.
RACE = """
import fcntl, hashlib, multiprocessing, os, pathlib, sys
from rsccl import _shim
torch, ranks, locks = sys.argv[1:]
def refuse(*_):
    raise OSError(38, "Function not implemented")
if locks == "no":
    fcntl.flock = refuse
def ask():
    start.wait()
    try:
        answer = hashlib.sha256(_shim.find(pathlib.Path(torch)).read_bytes()).hexdigest()
    except ImportError as error:
        answer = repr(error)
    os.write(1, f"{answer}\\n".encode())
forks = multiprocessing.get_context("fork")
start = forks.Barrier(int(ranks))
for _ in range(int(ranks)):
    forks.Process(target=ask).start()
"""
# A stand-in for the compiler. It counts the links, and writes each one slowly and differently.
COMPILER = """#!/bin/sh
case "$*" in *-shared*) ;; *) exit 0 ;; esac
for output; do :; done
echo link >>"$0.log"
head -c 1000 {shim} >"$output"
sleep 2
{ending}
"""
FINISH = 'tail -c +1001 {shim} >>"$output"; echo $$ >>"$output"'


class Installation:
    """A copy of the package without its shims, and an empty cache."""

    def __init__(self, folder):
        self.folder = folder
        self.package = folder / "rsccl"
        ignored = shutil.ignore_patterns("prebuilt", "_native.*.so")
        shutil.copytree(Path(rsccl.__file__).parent, self.package, ignore=ignored)
        (self.package / Path(_native.__file__).name).symlink_to(_native.__file__)
        self.cache = folder / "cache"
        self.env = {"PYTHONPATH": str(folder), "XDG_CACHE_HOME": str(self.cache)}

    def use_compiler(self, ending=FINISH):
        shim, script = shlex.quote(str(SHIM)), self.folder / "compiler"
        script.write_text(COMPILER.format(shim=shim, ending=ending.format(shim=shim)))
        script.chmod(0o755)
        self.env["CXX"] = shlex.quote(str(script))

    def links(self):
        return len((self.folder / "compiler.log").read_text().split())

    def shims(self):
        return list(self.cache.rglob("*.so"))

    def race(self, ranks, locks="yes"):
        """The distinct answers. Without site-packages, nothing imports torch."""
        answers = python("-S", "-c", RACE, TORCH, ranks, locks, env=self.env).stdout.splitlines()
        assert len(answers) == ranks
        return set(answers)

    def doctor(self):
        return python("-m", "rsccl", "doctor", "--no-self-test", env=self.env, check=False).stdout


@pytest.fixture
def bare(tmp_path):
    (tmp_path / "a folder").mkdir()
    return Installation(tmp_path / "a folder")


@pytest.mark.skipif(
    torch.__version__ < "2.12", reason="it is slow, and nightlies resemble the newest torch"
)
def test_two_ranks_compile_the_shim_once_and_sum(bare):
    (bare.folder / "sum.py").write_text(SUM)
    # Optimising would add half as much again.
    done = torchrun(2, bare.folder / "sum.py", env={**bare.env, "CXXFLAGS": "-O0"}, timeout=900)
    assert done.stderr.count("compiling the shim") == len(bare.shims()) == 1


def test_64_ranks_at_once_compile_once_and_get_one_whole_file(bare):
    bare.use_compiler()
    (digest,) = bare.race(64)
    (shim,) = bare.shims()
    assert (len(digest), bare.links()) == (64, 1)
    assert shim.read_bytes().startswith(SHIM.read_bytes())


def test_ranks_get_one_whole_file_where_the_file_system_has_no_locks(bare):
    bare.use_compiler()
    (digest,) = bare.race(8, locks="no")
    assert (len(digest), len(bare.shims())) == (64, 1)
    assert bare.links() > 1


def test_a_failure_reaches_all_who_waited_and_the_next_job_tries_again(bare):
    bare.use_compiler("echo out of memory >&2; exit 4")
    (error,) = bare.race(16)
    assert "status 4" in error and "out of memory" in error
    assert (bare.links(), bare.shims()) == (1, [])
    bare.use_compiler()
    assert len(bare.race(1).pop()) == 64


def test_a_rank_that_is_killed_while_it_compiles_holds_up_nobody(bare):
    bare.use_compiler("kill -KILL $PPID")
    command = [sys.executable, "-S", "-c", RACE, TORCH, "1", "yes"]
    assert subprocess.run(command, env=os.environ | bare.env, capture_output=True).stdout == b""
    bare.use_compiler()
    assert len(bare.race(1).pop()) == 64


def test_doctor_compiles_ahead_so_that_jobs_need_no_compiler(bare):
    bare.use_compiler()
    report = bare.doctor()
    (shim,) = bare.shims()
    assert f"compiled here: {shim}" in report
    bare.env["CXX"] = "no-such-compiler"
    assert len(bare.race(1).pop()) == 64


def test_without_a_compiler_the_error_says_what_to_do(bare):
    bare.env["CXX"] = "no-such-compiler"
    (error,) = bare.race(1)
    assert f"no shim for torch {torch.__version__}" in error
    assert "install g++, or name one in CXX" in error


def test_without_a_cache_to_write_in_the_error_says_what_to_do(bare):
    # Permissions would not stop root.
    bare.cache.touch()
    (error,) = bare.race(1)
    assert "cannot be written" in error and "set XDG_CACHE_HOME" in error


def test_a_shim_for_another_engine_is_refused(bare):
    stamp = _native.INTERFACE.encode()
    stale = bare.package / "_shim/prebuilt" / Torch.at(TORCH).shim_name
    stale.parent.mkdir()
    stale.write_bytes(SHIM.read_bytes().replace(stamp, b"x" * len(stamp)))
    report = bare.doctor()
    assert "compiled for another build of the engine" in report and f"Delete {stale}" in report


def _torch(folder, version, commit="a" * 40, size=1):
    (folder / "lib").mkdir(parents=True)
    for name in ("c10", "torch_cpu", "torch_python"):
        (folder / f"lib/lib{name}.so").write_bytes(bytes(size))
    (folder / "version.py").write_text(f"__version__ = '{version}'\ngit_version = '{commit}'\n")
    return Torch.at(folder)


def test_flavours_of_a_release_share_a_shim_and_other_builds_do_not(tmp_path):
    builds = [
        ("2.11.0+cu130",),
        ("2.11.0+cpu",),
        ("2.11.0+cu130", "a" * 40, 2),
        ("2.11.0+cu130", "b" * 40),
        ("2.11.1+cu130",),
        ("2.11.0.dev20260101+cu130",),
    ]
    torches = [_torch(tmp_path / str(index), *build) for index, build in enumerate(builds)]
    shares = [each.shim_name == torches[0].shim_name for each in torches]
    assert shares == [True, True, True, False, False, False]
    assert len(set(map(identity, torches))) == len(torches)


def test_the_engine_needs_no_torch(bare):
    code = "import rsccl._native; print(open('/proc/self/maps').read())"
    loaded = python("-S", "-c", code, env=bare.env).stdout
    assert "_native" in loaded and "libc10" not in loaded
