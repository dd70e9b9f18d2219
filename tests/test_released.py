"""What was written for, or stored by, release 0.1.0 still works.

The files in `released/` came from that release's build, and never change. Its `_tune.save` wrote
`tuning.json` from made-up timings.
"""

import argparse
import ast
import importlib
import json
import re
import shutil
from pathlib import Path

import pytest

from harness.commands import ROOT
from rsccl import _cli, _tune
from rsccl._bench.results import Case, Result, to_json
from test_public_names import public_names

RELEASED = Path(__file__).with_name("released")
# Those that other programs defined, and that rsccl follows too.
BORROWED_VARIABLES = [
    "GLOO_SOCKET_IFNAME",
    "NCCL_ASYNC_ERROR_HANDLING",
    "NCCL_BLOCKING_WAIT",
    "NCCL_HOSTID",
    "TORCH_FR_BUFFER_SIZE",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_BLOCKING_WAIT",
    "TORCH_NCCL_TRACE_BUFFER_SIZE",
]


def _parameters(signature):
    """The positional and the keyword-only parameters, each with its default, and the `*` one."""
    given = ast.parse("def f" + re.sub(r"<.*?>", lambda it: repr(it[0]), signature) + ": ...")
    given = given.body[0].args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults

    def pairs(names, values):
        return [(n.arg, v and ast.unparse(v)) for n, v in zip(names, values, strict=True)]

    return pairs(given.args, defaults), pairs(given.kwonlyargs, given.kw_defaults), given.vararg


def _accepts_the_same_calls(old, new):
    (positional, keywords, rest), (now, now_keywords, now_rest) = map(_parameters, (old, new))
    added = {*now, *now_keywords} - {*positional, *keywords}
    return (
        now[: len(positional)] == positional
        and {*keywords} <= {*now, *now_keywords}
        and (rest is None or (now_rest is not None and now == positional))
        and all(default is not None for _, default in added)
    )


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        ("(a, b=1, d=0, *, e=0, c=2)", True),
        ("(a, b=1, c=2)", True),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(z, b=1, *, c=2)", False),
        ("(a, b=0, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, b=1)", False),
        ("(a, b=1, *, c=2, d)", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, accepted):
    assert _accepts_the_same_calls("(a, b=1, *, c=2)", new) == accepted


def _signatures(lines):
    """A name alone stands under itself, and that of a call under itself and a parenthesis."""
    found = {}
    for line in lines:
        name, opening, rest = line.partition("(")
        if name == "rsccl.Options":  # Its line lists no defaults, and all have one.
            rest = re.sub(r"(\w+)", r"\1=None", rest)
        found[name + opening] = opening + rest
    return found


def test_every_released_name_is_there_and_takes_the_same_calls():
    released = _signatures((RELEASED / "public_names.txt").read_text().splitlines())
    present = _signatures(name for line in public_names() for name in _spellings(line))
    assert released.keys() - present.keys() == set()
    calls = {name: (old, present[name]) for name, old in released.items() if old}
    assert {name: pair for name, pair in calls.items() if not _accepts_the_same_calls(*pair)} == {}


def _spellings(line):
    command, _, flags = line.rpartition(" ")
    return [f"{command} {flag}" for flag in flags.split("|")] if "|" in flags else [line]


def test_released_command_lines_mean_the_same():
    for line, meaning in json.loads((RELEASED / "command_lines.json").read_text()).items():
        command, *arguments = line.split()
        parser = argparse.ArgumentParser()
        importlib.import_module(f"rsccl._{command}").add_arguments(parser)
        parsed = json.loads(json.dumps(vars(parser.parse_args(arguments)), default=str))
        assert {name: parsed[name] for name in meaning} == meaning, line


def test_every_released_variable_is_still_read():
    """Other tests set them. This one notices a variable that is renamed along with its test."""
    files = [*ROOT.glob("rust/*/src/**/*.rs"), *ROOT.glob("build_backend/*.py")]
    files += [file for file in ROOT.glob("python/**/*.py") if file.stem != "_doctor"]
    named = {name for file in files for name in re.findall(r'"([A-Z_]+)"', file.read_text())}
    ours = re.findall(r"^RSCCL_\w+", (RELEASED / "public_names.txt").read_text(), re.MULTILINE)
    assert {*ours, *BORROWED_VARIABLES} - named == set()


def test_a_version_1_trace_opens_whole(capsys, tmp_path):
    timeline = tmp_path / "timeline.json"
    assert _cli.main(["trace", str(RELEASED / "trace"), f"--timeline={timeline}"]) == 0
    report = capsys.readouterr().out
    assert "Read the records of 2 of 2 ranks." in report
    assert (
        "parted at CPU collective #2: rank 0 called all_reduce(8 x float32, SUM), "
        "but rank 1 called all_reduce(9 x float32, SUM)"
    ) in report
    for call in ("barrier()", "to rank 1, tag 3", "from rank 0, tag 3", "9 x float32"):
        assert call in timeline.read_text()


def test_a_version_1_tuning_table_survives_the_saving_of_another(tmp_path):
    """`rust/core/src/tuning.rs` checks what "auto" makes of the same file."""
    path = Path(shutil.copy(RELEASED / "tuning.json", tmp_path))
    (table,) = json.loads(path.read_text())["tables"]
    _tune.save(path, {"hardware": "other"})
    assert json.loads(path.read_text())["tables"] == [table, {"hardware": "other"}]
    assert list(tmp_path.iterdir()) == [path]


def test_a_version_1_bench_report_is_written_again_with_every_field():
    stored = json.loads((RELEASED / "bench.json").read_text())
    found = []
    for row in map(dict, stored["results"]):
        case = Case(**{name: row.pop(name) for name in ("op", "dtype", "mode", "bytes")})
        found.append((case, [Result(**row)]))
    again = json.loads(to_json(stored["setup"], found))
    assert again["version"] == stored["version"]
    for old, new in zip(stored["results"], again["results"], strict=True):
        assert old.items() <= new.items()
