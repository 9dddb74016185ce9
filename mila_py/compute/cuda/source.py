"""CUDA source as it is compiled, and the signatures of its kernels."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

_HEADERS = Path(__file__).with_name("include")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]+"([^"]+)".*$', re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_KERNEL = re.compile(
    r'(?:template\s*<(?P<template>[^<>]*)>\s*)?(?P<plain>extern\s+"C"\s+)?__global__\s+'
    r"(?:(?:void|__launch_bounds__\s*\([^()]*\))\s+)+(?P<name>\w+)\s*\((?P<parameters>[^()]*)\)"
)
_QUALIFIERS = {"const", "volatile", "__restrict__", "*"}


class Parameter(NamedTuple):
    name: str
    type: str  # Without qualifiers; for a pointer, what it points to.
    is_pointer: bool


class Signature(NamedTuple):
    template: tuple[str, ...]
    parameters: tuple[Parameter, ...]


class Source:
    """A translation unit with its quoted includes pasted in.

    CuPy's disk cache is keyed by the text alone, so it would not see an edit to an included file.
    """

    def __init__(self, text: str, path: Path | None) -> None:
        self.path = path
        self.text = _expand(text, path, set())
        self.kernels = {
            match["name"]: Signature(
                tuple(part.split()[-1] for part in _split(match["template"] or "")),
                tuple(map(_parameter, _split(match["parameters"]))),
            )
            for match in _KERNEL.finditer(_COMMENT.sub("", self.text))
        }


@functools.cache
def load_source(source: Path | str) -> Source:
    if isinstance(source, Path):
        return Source(source.read_text(encoding="utf-8"), source)
    return Source(source, None)


def _expand(text: str, path: Path | None, seen: set[Path]) -> str:
    def paste(match: re.Match[str]) -> str:
        for folder in [*([path.parent] if path else []), _HEADERS]:
            header = (folder / match[1]).resolve()
            if header in seen:
                return ""
            if header.is_file():
                seen.add(header)
                return _expand(header.read_text(encoding="utf-8"), header, seen)
        return match[0]  # Not the project's: left to NVRTC.

    return _INCLUDE.sub(paste, text.replace("#pragma once\n", ""))


def _split(declarations: str) -> list[str]:
    return [part for part in map(str.strip, declarations.split(",")) if part]


def _parameter(declaration: str) -> Parameter:
    *words, name = re.findall(r"\w+|\*", declaration)
    return Parameter(name, " ".join(w for w in words if w not in _QUALIFIERS), "*" in words)
