"""Which module uses which, read from the sources of a Rust crate or a Python package.

A module is a tuple of names, from the root down. A graph maps each to the set that it uses.
"""

import ast
import graphlib
import re
from collections import defaultdict

_RUST_NOISE = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \br(\#*)".*?"\1 | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])'""",
    re.DOTALL | re.VERBOSE,
)
_RUST_TOKEN = re.compile(r"#\[cfg\((?:all\()?test\b[^\]]*\]|\w+|::|\S")


def circles(graph):
    """One circle, as a list of modules, for each folder whose files and folders form any."""
    levels = defaultdict(lambda: defaultdict(set))
    for user, used in edges(graph):
        shared = 0
        while user[: shared + 1] == used[: shared + 1]:
            shared += 1
        levels[user[:shared]][used[: shared + 1]].add(user[: shared + 1])
    found = []
    for level in levels.values():
        try:
            graphlib.TopologicalSorter({it: sorted(level[it]) for it in sorted(level)}).prepare()
        except graphlib.CycleError as error:
            found.append(error.args[1])
    return found


def edges(graph):
    return sorted((user, used) for user in graph for used in graph[user] if user != used)


def python_graph(package):
    """Imports count wherever they stand, also in functions and under `TYPE_CHECKING`."""
    files = {_module(path, package, "__init__"): path for path in package.rglob("*.py")}
    stubs = {_module(path, package, "__init__") for path in package.rglob("*.pyi")}
    graph = {module: set() for module in (*files, *stubs)}
    for module, path in files.items():
        folder = (package.name, *path.parent.relative_to(package).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name.split(".") for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = folder[: len(folder) + 1 - node.level] if node.level else ()
                base += tuple(node.module.split(".") if node.module else ())
                names = [[*base, alias.name] for alias in node.names]
            for first, *rest in names:
                if first == package.name:
                    while tuple(rest) not in graph:
                        rest.pop()
                    graph[module].add(tuple(rest))
    return graph


def rust_graph(sources):
    """A name leads to the file that defines it. Test code is left out, and a `pub use` counts only
    if the file uses the name too."""
    crate = _Crate(sources)
    graph = {module: set() for module in crate.files}
    for scope, path in crate.paths:
        target = crate.resolve(scope, path)
        if target is not None:
            graph[crate.file_of(scope)].add(crate.file_of(target))
    return graph


def _module(path, root, *index_names):
    parts = path.relative_to(root).with_suffix("").parts
    return parts[:-1] if parts[-1] in index_names else parts


class _Crate:
    def __init__(self, sources):
        self.on_disk = {_module(it, sources, "mod", "lib"): it for it in sources.rglob("*.rs")}
        self.files = set()
        # For each module, inline ones too: the words in its code, and what its `use` items bind.
        self.words = defaultdict(set)
        self.imports = defaultdict(dict)
        self.globs = defaultdict(list)
        self.defined = defaultdict(set)
        self.paths = []
        self._read_file(())
        for scope, imports in self.imports.items():
            for name, (path, is_public) in imports.items():
                if not is_public or name in self.words[scope]:
                    self.paths.append((scope, path))
        for scope in list(self.globs):
            # `pub(crate)` names no module.
            self.paths += [(scope, [word]) for word in self.words[scope] - {"crate", "super"}]

    def file_of(self, module):
        return module if module in self.files else self.file_of(module[:-1])

    def resolve(self, scope, path):
        """The module that is or defines what `path` names, or None if that is in another crate."""
        return (self._follow(scope, path, frozenset()) or (None,))[0]

    def _follow(self, scope, path, seen):
        """The module, and whether the path names the module itself."""
        for index, name in enumerate(path):
            if name in ("crate", "super", "self"):
                scope = {"crate": (), "super": scope[:-1], "self": scope}[name]
                continue
            found = self._look_up(scope, name, seen)
            if found is None:
                is_ours = index > 0 and name not in self.imports[scope]
                return (scope, False) if is_ours else None
            scope, is_module = found
            if not is_module:
                return found
        return scope, True

    def _look_up(self, scope, name, seen):
        if (*scope, name) in self.words:
            return (*scope, name), True
        if name in self.defined[scope]:
            return scope, False
        if (scope, name) in seen:
            return None
        seen |= {(scope, name)}
        if name in self.imports[scope]:
            return self._follow(scope, self.imports[scope][name][0], seen)
        sources = filter(None, (self._follow(scope, glob, seen) for glob in self.globs[scope]))
        found = (self._look_up(module, name, seen) for module, is_module in sources if is_module)
        return next(filter(None, found), None)

    def _read_file(self, module):
        self.files.add(module)
        text = _RUST_NOISE.sub(" ", self.on_disk[module].read_text())
        self._read(module, _RUST_TOKEN.findall(text))

    def _read(self, scope, tokens):
        words, at, depth = self.words[scope], 0, 0
        while at < len(tokens):
            token, following = tokens[at], tokens[at + 1 : at + 3]
            end = at + 1
            if token.startswith("#[cfg("):
                end = _end_of_item(tokens, at)
            elif token == "mod" and following[1:] == [";"]:
                self._read_file((*scope, following[0]))
                end = at + 3
            elif token == "mod" and following[1:] == ["{"]:
                end = _end_of_item(tokens, at)
                self._read((*scope, following[0]), tokens[at + 3 : end - 1])
            elif token == "use" and following[0] != "<":
                end = tokens.index(";", at)
                is_public = at > 0 and tokens[at - 1] in ("pub", ")")
                for name, path in _use_tree(tokens[at + 1 : end]):
                    if name == "*":
                        self.globs[scope].append(path)
                    else:
                        self.imports[scope][name] = path, is_public
            elif token.isidentifier() and tokens[at - 1] != ".":
                while tokens[end : end + 1] == ["::"] and tokens[end + 1].isidentifier():
                    end += 2
                words.add(token)
                if end > at + 1:
                    self.paths.append((scope, tokens[at:end:2]))
                if depth == 0 and token in _DEFINING:
                    self.defined[scope].add(following[0])
            depth += (token == "{") - (token == "}")
            at = end


_DEFINING = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}


def _end_of_item(tokens, at):
    """Just past the item, field or statement that starts at `at`."""
    depth = 0
    for end in range(at, len(tokens)):
        token = tokens[end]
        depth += (token in "([{") - (token in ")]}")
        if depth < 0:
            return end
        if depth == 0 and token in ";}":
            return end + 1
    return len(tokens)


def _use_tree(tokens):
    """Each name that a `use` binds, with its path."""
    prefixes, path, alias = [[]], [], None
    for before, token in zip([None, *tokens], [*tokens, ","], strict=True):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = []
        elif token in (",", "}"):
            if path:
                whole = prefixes[-1] + (path if path != ["self"] else [])
                name = f"_{whole}" if alias == "_" else alias or whole[-1]
                yield name, whole[:-1] if name == "*" else whole
            path, alias = [], None
            if token == "}":
                prefixes.pop()
        elif before == "as":
            alias = token
        elif token not in ("::", "as"):
            path.append(token)
