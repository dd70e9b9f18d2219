"""No modules use each other in a circle, and the GPU layer's folders use only those below them."""

from itertools import pairwise
from pathlib import Path

import pytest

from module_graph import circles, edges, python_graph, rust_graph

ROOT = Path(__file__).parents[1]
CRATES = sorted(path.parent.name for path in ROOT.glob("rust/*/Cargo.toml"))
# From the top down.
GPU_LAYERS = [
    "interop",
    "transport",
    "channel",
    "algo",
    "link",
    "memory",
    "bootstrap",
    "device",
    "sys",
]


def name(module):
    return "/".join(module) or "(root)"


def describe_circles(graph):
    """Each circle, then for each of its steps one use that makes it."""
    lines = []
    for circle in circles(graph):
        lines.append(" -> ".join(map(name, circle)))
        depth = max(map(len, circle))
        for step in pairwise(circle):
            user, used = next(it for it in edges(graph) if (it[0][:depth], it[1][:depth]) == step)
            lines.append(f"  {name(user)} uses {name(used)}")
    return "\n".join(lines)


def upward_uses(graph, layers):
    depth = {(layer,): index for index, layer in enumerate(layers)}
    return [
        f"{name(user)} uses {name(used)}"
        for user, used in edges(graph)
        if depth.get(user[:1], -1) > depth.get(used[:1], -1)
    ]


@pytest.mark.parametrize("crate", CRATES)
def test_a_crate_has_no_circle(crate):
    graph = rust_graph(ROOT / "rust" / crate / "src")
    if crate == "bridge":
        # cxx needs one module that names both sides.
        graph["ffi",] = set()
    found = describe_circles(graph)
    assert not found, found


def test_the_python_package_has_no_circle():
    found = describe_circles(python_graph(ROOT / "python/rsccl"))
    assert not found, found


def test_gpu_folders_use_only_those_below():
    graph = rust_graph(ROOT / "rust/gpu/src")
    assert {module[0] for module in graph if module} == set(GPU_LAYERS)
    assert upward_uses(graph, GPU_LAYERS) == []


def plant(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


CRATE = {
    "lib.rs": "mod a; mod b; mod dir; pub use a::A; pub use dir::*; pub const ROOT: u8 = 0;",
    "a.rs": "use crate::b::B; pub struct A; pub fn f() {}",
    "b.rs": "pub struct B;",
    "dir/mod.rs": "mod x; mod y; pub use x::X; pub use y::Y as Why; pub struct Own;",
    "dir/x.rs": "use super::Why; use crate::{ROOT, b}; pub struct X;",
    "dir/y.rs": "pub struct Y;",
}


@pytest.mark.parametrize(
    ("additions", "circle"),
    [
        ({"b.rs": "use crate::a::A;"}, "a b"),
        ({"b.rs": "use crate::{ROOT, a::{self, f}};"}, "a b"),
        ({"b.rs": "use crate::A;"}, "a b"),
        ({"b.rs": "use super::a::*; fn g() { f() }"}, "a b"),
        ({"b.rs": "use super::*; fn g(_: A) {}"}, "a b"),
        ({"b.rs": "fn g() { let _ = '\"'; crate::a::f(); }"}, "a b"),
        ({"b.rs": "mod inner { use super::super::A as _; }"}, "a b"),
        ({"b.rs": "#[cfg(test)] mod tests {} use crate::A;"}, "a b"),
        ({"dir/y.rs": "use super::X;"}, "dir/x dir/y"),
        ({"dir/y.rs": "use crate::X;"}, "dir/x dir/y"),
        ({"dir/y.rs": "use super::Own;", "dir/mod.rs": "fn g(_: Why) {}"}, "dir dir/y"),
        # No file comes back to itself here, but the folder does.
        ({"b.rs": "use crate::dir::Why;"}, "b dir"),
    ],
)
def test_a_planted_circle_is_named(tmp_path, additions, circle):
    files = {path: f"{text}\n{additions.get(path, '')}" for path, text in CRATE.items()}
    found = describe_circles(rust_graph(plant(tmp_path, files)))
    assert set(found.splitlines()[0].split(" -> ")) == set(circle.split()), found


@pytest.mark.parametrize(
    "addition",
    [
        "",
        '/// [`crate::A`]\nconst TEXT: &str = "crate::a::A";',
        "#[cfg(test)] mod tests { use crate::A; }",
        "use crate::ROOT; use std::fmt; fn g(a: u8) -> impl Sized + use<> { a }",
    ],
)
def test_what_is_no_use_makes_no_circle(tmp_path, addition):
    files = CRATE | {"b.rs": f"pub struct B;\n{addition}"}
    assert describe_circles(rust_graph(plant(tmp_path, files))) == ""


def test_a_planted_upward_use_is_named(tmp_path):
    graph = rust_graph(plant(tmp_path, CRATE))
    assert upward_uses(graph, ["a", "b", "dir"]) == ["dir/x uses (root)", "dir/x uses b"]


@pytest.mark.parametrize(
    ("text", "circle"),
    [
        ("from pkg import native", ""),
        ("import pkg.a", "a b"),
        ("def g():\n    from . import a", "a b"),
        ("if TYPE_CHECKING:\n    from pkg.a import f", "a b"),
        ("from pkg import f", "(root) a b"),
        ("from .sub.y import g", "b sub"),
    ],
)
def test_a_planted_python_circle_is_named(tmp_path, text, circle):
    files = {"__init__.py": "from pkg.a import f", "a.py": "from pkg import b", "b.py": text}
    files |= {"native.pyi": "", "sub/__init__.py": "", "sub/x.py": "from .. import b"}
    graph = python_graph(plant(tmp_path / "pkg", files | {"sub/y.py": ""}))
    assert {name(module) for it in circles(graph) for module in it} == set(circle.split())
