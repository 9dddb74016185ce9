"""Who may import whom. The sources are parsed, so that nothing has to be imported."""

import ast
import functools
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import mila_py as mila

ROOT = Path(mila.__file__).parent
# Each may import those before it.
PACKAGES = [
    *("tensor", "compute", "ops", "nn", "testing", "optim", "io"),
    *("models", "tuning", "distributed", "text", "train", "bench", "cli"),
]


def imported_names(path):
    """`(module, name)` for each `from module import name` in a file."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


def imports_in(node, for_types):
    """The modules that a file imports, in functions too; `for_types`, also in `TYPE_CHECKING`."""
    if not for_types and isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from imports_in(child, for_types)


@functools.cache
def imports(for_types):
    """For each module of the package, the others that it imports."""
    paths = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in ROOT.rglob("*.py")
    }
    return {
        module: {
            name if name in paths else name.rpartition(".")[0]
            for name in imports_in(ast.parse(path.read_text(encoding="utf-8")), for_types)
            if name.startswith("mila_py.")
        }
        for module, path in paths.items()
    }


def test_imports_flow_one_way():
    def place(module):
        package = [*module.split("."), ""][1]
        return PACKAGES.index(package) if package in PACKAGES else None

    packages = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    assert packages == set(PACKAGES)
    assert not [
        f"{module} imports {other}"
        for module, others in imports(for_types=True).items()
        for other in others
        if None not in (place(module), place(other)) and place(other) > place(module)
    ]


def test_no_modules_import_each_other_in_a_circle():
    graphlib.TopologicalSorter(imports(for_types=False)).prepare()  # Raises, and names the circle.


def test_models_has_no_circle_even_for_type_checking():
    found = imports(for_types=True).items()
    graphlib.TopologicalSorter(
        {m: of for m, of in found if m.startswith("mila_py.models")}
    ).prepare()


def test_our_ops_are_written_with_the_names_that_users_have():
    private = ("mila_py.compute.op.", "mila_py.compute.cpu.language.")
    # These add primitives to the kernel language.
    extensions = {
        "attention/cpu_call.py",
        "common/philox_cpu.py",
        "rope/cpu_kernels.py",
    }
    not_ops = {"fusions.py"}
    assert not [
        f"{path}: {module}.{name}"
        for path in (ROOT / "ops").rglob("*.py")
        if path.relative_to(ROOT / "ops").as_posix() not in extensions | not_ops
        for module, name in imported_names(path)
        if module.startswith(private)
    ]


def test_packages_use_few_of_each_other_s_private_names():
    """A subclass's use of its base's hooks, through `self` or `super()`, does not count."""
    defined, used = defaultdict(set), []
    for path in ROOT.rglob("*.py"):
        package = path.relative_to(ROOT).parts[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[node.name].add(package)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[node.id].add(package)
            elif isinstance(node, ast.ImportFrom):
                used += [(alias.name, package, path) for alias in node.names]
            elif not isinstance(node, ast.Attribute):
                continue
            elif ast.unparse(node.value) not in ("self", "cls", "super()"):
                used.append((node.attr, package, path))
            elif isinstance(node.ctx, ast.Store):
                defined[node.attr].add(package)
    foreign = [
        f"{path.relative_to(ROOT)}: {name}"
        for name, package, path in used
        if re.match(r"_[^_]", name) and name not in ("_fields", "_replace", "_asdict")
        if defined[name] and package not in defined[name]
    ]
    assert len(foreign) <= 30, foreign
