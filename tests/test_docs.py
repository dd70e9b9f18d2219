"""The manual's code, run as it stands there. Each test supplies the names that its block uses."""

import ctypes
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rsccl
from harness.commands import ROOT
from rsccl import _cli, _launcher

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def run(page, index, **given):
    names = {"torch": torch, "dist": dist, "rsccl": rsccl, **given}
    exec(blocks(ROOT / page)[index], names)
    return names


def test_no_python_block_lacks_a_test_here():
    found = {page.name: len(blocks(page)) for page in PAGES if blocks(page)}
    one_each = ["README.md", "migrating.md", "quantization.md", "settings.md", "testing.md"]
    one_each.append("within-a-host.md")
    assert found == {"api.md": 4, "gpu.md": 2, "healing.md": 3, **dict.fromkeys(one_each, 1)}


def _initialize(me, page):
    run(page, 0)
    total = me.tensor([me.rank + 1])
    dist.all_reduce(total)
    return dist.get_backend(), total.item()


@pytest.mark.parametrize("page", ["README.md", "docs/migrating.md"])
def test_initializing(ranks, page):
    assert ranks(2, backend=None).run(_initialize, page) == [("rsccl", 3)] * 2


def _use_options(me):
    group, total = run("docs/settings.md", 0)["group"], me.tensor([me.rank + 1])
    dist.all_reduce(total, group=group)
    dist.destroy_process_group(group)
    return total.item()


def test_options(ranks, device):
    assert ranks(2, device).run(_use_options) == [3, 3]


def _use_communicator(me):
    x, total, everything = me.tensor([me.rank + 1]), me.tensor([0]), me.tensor([0, 0])
    run("docs/api.md", 0, x=x, total=total, everything=everything)
    return total.tolist(), everything.tolist()


def test_communicator(ranks, device):
    assert ranks(2, device).run(_use_communicator) == [([3], [1, 2])] * 2


def _sum_and_normalize(me):
    x, residual, weight = me.tensor([1.0, -1.0]), me.tensor([2.0, -2.0]), me.tensor([3.0, 5.0])
    run("docs/within-a-host.md", 0, x=x, residual=residual, weight=weight)
    return residual.tolist(), x.round(decimals=4).tolist()


def test_an_all_reduce_with_its_norm(ranks, device):
    assert ranks(2, device).run(_sum_and_normalize) == [([4, -4], [3, -5])] * 2


def _quantize(me):
    tensor, whole = me.tensor([1.0] * 512), me.tensor([2.0 * me.rank] * 512)
    part = me.tensor([0.0] * 256)
    plain, sharded = (torch.nn.Linear(4, 4, device=tensor.device) for _ in range(2))
    models = {
        "ddp_model": torch.nn.parallel.DistributedDataParallel(plain),
        "model": fully_shard(sharded, mesh=init_device_mesh(tensor.device.type, (2,))),
    }
    run("docs/quantization.md", 0, tensor=tensor, input=whole, output=part, **models)
    torch.testing.assert_close(tensor, torch.full_like(tensor, 2))
    torch.testing.assert_close(part, torch.ones_like(part))


def test_quantization(ranks, device):
    ranks(2, device).run(_quantize)


def _choose_a_kernel(me):
    with torch.device("cuda"):
        comm = run("docs/gpu.md", 0, tensor=(ones := torch.ones(64)))["comm"]
    shared = run("docs/gpu.md", 1, comm=comm)["tensor"].fill_(2)
    comm.all_reduce(shared)
    return ones.unique().tolist(), shared.unique().tolist()


@pytest.mark.gpu
def test_kernels(shared_gpu):
    assert shared_gpu(2).run(_choose_a_kernel) == [([2], [4])] * 2


def _lend_the_handle(me):
    library, count = mock.Mock(), ctypes.c_int()
    run("docs/api.md", 1, group=dist.group.WORLD, library=library)
    pointer = ctypes.c_void_p(*library.set_communicator.call_args.args)
    assert ctypes.CDLL("libnccl.so.2").ncclCommCount(pointer, ctypes.byref(count)) == 0
    return count.value


@pytest.mark.gpu
def test_nccl_handle(ranks):
    assert ranks(2, "cuda").run(_lend_the_handle) == [2, 2]


def _register(me):
    me.init("gloo")
    tensor = symm_mem.empty(8, device="cuda")
    given = {"gloo_group": dist.group.WORLD, "symm_mem": symm_mem, "tensor": tensor}
    return run("docs/api.md", 2, **given)["memory"].world_size


@pytest.mark.gpu
@pytest.mark.skipif(torch.__version__ < "2.16", reason="registering needs torch 2.16")
def test_registering_a_handle(ranks, peer_memory_nccl):
    env = {"TORCH_SYMMMEM": "NCCL", **peer_memory_nccl}
    assert ranks(2, "cuda", None, env=env, fresh=True).run(_register) == [2, 2]


def _use_two_gpus(me):
    names = run("docs/api.md", 3, x=torch.ones(4, device="cuda:0"))
    return names["x"].tolist(), names["y"].tolist()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_local_group(ranks):
    assert ranks(1, "cuda", None).run(_use_two_gpus) == [([2] * 4, [2] * 4)]


def _heal(me, port):
    page, store = "docs/healing.md", dist.TCPStore("127.0.0.1", port)
    given = {"layers": torch.nn.Linear(2, 1), "batch": lambda step, rank: torch.ones(2) * rank}
    ddp = torch.nn.parallel.DistributedDataParallel
    trained = run(page, 0, store=store, DistributedDataParallel=ddp, **given)["layers"].bias.item()
    rank = run(page, 1, store=store, name=me.rank, members=[1, 0], uuid=99)["comm"].rank
    run(page, 2, store=store, rank=me.rank, size=2, weights=(weights := me.tensor([me.rank + 1])))
    return rank, weights.item(), trained


def test_healing(ranks):
    store = _launcher.serve_store()
    first, second = ranks(2, backend=None).run(_heal, store.port)
    assert (first, second) == ((1, 1, first[2]), (0, 1, first[2]))


def _sum_as_the_page_does(me):
    return run("docs/testing.md", 0)["_sum"](me)


def test_the_sample_test(ranks, device):
    # Ranks cannot import a function that `exec` made, so each reads it from the page.
    def start(*args):
        return mock.Mock(run=lambda _: ranks(*args).run(_sum_as_the_page_does))

    run("docs/testing.md", 0)["test_sum"](start, device)


def test_the_rust_lines_are_those_of_an_example():
    (block,) = blocks(ROOT / "docs/api.md", "rust")
    example = (ROOT / "rust/engine/examples/estimate_pi.rs").read_text()
    assert [line for line in block.splitlines() if line not in example] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\|.*\]\(docs/(.+?\.md)\)", PAGES[0].read_text(), re.M))
    assert listed == {page.name for page in PAGES[1:]}


def test_the_readme_repeats_only_figures_of_the_benchmarks():
    def figures(text):
        cells = re.findall(r"\| ([^|]*)", "".join(re.findall(r"^\|[^|]*(\|.*)", text, re.M)))
        return set(re.findall(r"\d[\d,.]*\d", " ".join(cells)))

    headline = figures(PAGES[0].read_text().split("## Speed")[1].split("## ")[0])
    assert headline and headline <= figures((ROOT / "docs/benchmarks.md").read_text())


def test_every_command_has_a_section():
    sections = re.findall(r"^## `rsccl (\w+)`", (ROOT / "docs/commands.md").read_text(), re.M)
    assert sorted(sections) == sorted(_cli.COMMANDS)


def test_the_sample_algorithm_is_the_real_one():
    page = (ROOT / "docs/architecture.md").read_text()
    file, line = re.findall(r"```rust\n(.*?)```", page, re.DOTALL)
    assert file in (ROOT / "rust/gpu/src/algo/two_shot.rs").read_text()
    assert line in (ROOT / "rust/gpu/src/algo/registry.rs").read_text()
