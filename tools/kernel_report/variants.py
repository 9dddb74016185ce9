"""The package's kernels, and the instances of each that its `// variants:` line declares."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

import mila_py
from mila_py.compute.cuda.source import Source

PACKAGE = Path(mila_py.__file__).parent

# What a name stands for on its own, and the lists that have a name.
_DEFAULTS = {"T": "float | fp16 | bf16", "ALIGNED": "true | false", "LAYOUT": "0|1|2|3|4|5"}
_LISTS = {"data_and_parameters": "float,float | fp16,fp16 | fp16,float | bf16,bf16 | bf16,float"}
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


class DeclarationError(ValueError):
    """A templated kernel's `// variants:` line is missing or does not fit the template."""


class Variant(NamedTuple):
    expression: str  # As the launcher spells it.
    is_aligned: bool  # Whether it is for data that 16-byte accesses can reach.


class Kernel(NamedTuple):
    path: Path
    name: str
    variants: tuple[Variant, ...]
    reads_data: bool  # Whether it has a const pointer to one of the template's types.
    writes_data: bool

    @property
    def folder(self) -> str:
        return self.path.parent.name


def find_kernels(root: Path = PACKAGE, folders: list[str] | None = None) -> list[Kernel]:
    paths = (p for p in sorted(root.rglob("*.cu")) if not folders or p.parent.name in folders)
    kernels = [kernel for path in paths for kernel in read_kernels(path)]
    seen: dict[str, Path] = {}
    for kernel in kernels:
        # The simulator knows a kernel by its name alone.
        if seen.setdefault(kernel.name, kernel.path) != kernel.path:
            raise DeclarationError(f"{kernel.name} is in {seen[kernel.name]} and {kernel.path}")
    return kernels


def read_kernels(path: Path) -> list[Kernel]:
    source = Source(path.read_text(encoding="utf-8"), path)
    code = _COMMENT.sub(lambda comment: " " * len(comment[0]), source.text)
    kernels = []
    for name, signature in source.kernels.items():
        head = re.search(
            rf"(?:template\s*<[^<>]*>\s*)?__global__[^{{;]*?\b{name}\s*\(([^()]*)\)", code
        )
        if head is None:
            raise DeclarationError(f"{path}: the definition of {name} was not found")
        variants: tuple[Variant, ...] = (Variant(name, False),)
        if signature.template:
            try:
                line = _declaration(source.text[: head.start()])
                variants = _expand(name, signature.template, line)
            except DeclarationError as error:
                raise DeclarationError(f"{path}: {name} {error}") from None
        constant = [
            "const" in text.partition("*")[0].split()
            for text, parameter in zip(head[1].split(","), signature.parameters, strict=False)
            if parameter.is_pointer and parameter.type in signature.template
        ]
        kernels.append(Kernel(path, name, variants, any(constant), not all(constant)))
    return kernels


def _declaration(before: str) -> str:
    """The `variants:` text in the comment lines that end `before`, with its continuations."""
    above = itertools.takewhile(
        lambda line: line.startswith("//"), map(str.strip, reversed(before.rstrip().splitlines()))
    )
    lines = [line[2:].strip() for line in above][::-1]
    for index, line in enumerate(lines):
        if line.startswith("variants:"):
            text = line.removeprefix("variants:")
            for more in lines[index + 1 :]:
                if text.endswith(tuple(";|,=")) or more.startswith(tuple(";|,=")):
                    text += more
                elif "=" in more and re.fullmatch(r"[\w,=|; ]+", more):
                    text += ";" + more
                else:
                    break
            return text
    raise DeclarationError("is a template, and has no `// variants:` line above it")


def _expand(name: str, template: tuple[str, ...], line: str) -> tuple[Variant, ...]:
    declared: list[str] = []
    groups = []
    for group in filter(None, map(str.strip, line.split(";"))):
        left, _, right = map(str.strip, group.partition("="))
        names = _split(left)
        choices = [
            _split(c) for c in (_LISTS.get(right, right) or _DEFAULTS.get(left, "")).split("|")
        ]
        if any(
            len(c) != len(names) or not all(re.fullmatch(r"-?\w+", v) for v in c) for c in choices
        ):
            raise DeclarationError(f"needs a value for each of {names} in each choice: {group!r}")
        declared += names
        groups.append(choices)
    if sorted(declared) != sorted(template):
        raise DeclarationError(f"is a template of {list(template)}, but declares {declared}")
    variants = []
    for choice in itertools.product(*groups):
        values = dict(zip(declared, itertools.chain(*choice), strict=True))
        aligned = values.get("ALIGNED") == "true" or values.get("LAYOUT") in ("0", "1")
        variants.append(Variant(f"{name}<{', '.join(values[n] for n in template)}>", aligned))
    return tuple(dict.fromkeys(variants))


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]
