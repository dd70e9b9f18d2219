"""Pins all that programs may rely on. Lines of public_names.txt may be added, but never lost."""

import argparse
import ast
import importlib
import inspect
import re
from pathlib import Path

import rsccl
from rsccl._cli import COMMANDS
from rsccl._doctor import SETTINGS

PACKAGE = Path(rsccl.__file__).parent


def _signature(function):
    """Names, order and defaults of the parameters: what a call depends on."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def _names_in(name, thing):
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from _names_in(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing) and thing.__module__.startswith("rsccl"):
        yield name
        for member in vars(thing):
            if not member.startswith("_"):
                yield from _names_in(f"{name}.{member}", getattr(thing, member))
        if inspect.isfunction(thing.__init__):
            fields = re.findall(r"self\.([a-z]\w*)", inspect.getsource(thing.__init__))
            yield from (f"{name}.{field}" for field in set(fields) - set(vars(thing)))
        if thing in (rsccl.LocalGroup, rsccl.elastic.Job):  # The others come from functions.
            yield name + _signature(thing.__init__)
    elif inspect.isfunction(thing) or inspect.ismethod(thing):
        yield name + _signature(thing)
    else:
        yield name


def _options_constructor():
    """Extension classes have no signature, so the stub's stands in."""
    stub = ast.parse((PACKAGE / "_native.pyi").read_text())
    options = next(node for node in stub.body if getattr(node, "name", None) == "Options")
    keywords = [argument.arg for argument in options.body[0].args.kwonlyargs]
    return f"rsccl.Options(*, {', '.join(keywords)})"


def _flags():
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"rsccl._{command}").add_arguments(parser)
        for action in parser._actions:
            yield f"rsccl {command} {'|'.join(action.option_strings) or action.dest}"


def public_names():
    return sorted([*_names_in("rsccl", rsccl), _options_constructor(), *_flags(), *SETTINGS])


def test_the_public_names_are_the_pinned_ones():
    assert public_names() == Path(__file__).with_name("public_names.txt").read_text().splitlines()


def test_every_other_module_is_private():
    modules = {path.stem for path in PACKAGE.glob("[!_]*") if path.name != "py.typed"}
    assert modules == {"elastic", "hooks", "nccl", "nvshmem", "torchft"}
