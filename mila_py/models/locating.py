"""Finding a published model's files: in a folder, or through huggingface_hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from mila_py.models.settings import Settings

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Source:
    """A model's files. From the hub, the weights are fetched only when `weights` is called."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(
                f"from_pretrained: name_or_folder must be a str or a path, got {name_or_folder!r}"
            )
        self.folder, self._name, self._revision = Path(name_or_folder).expanduser(), "", revision
        if self.folder.is_file():
            raise NotADirectoryError(
                f"from_pretrained: {self.folder} is a file; give the folder that holds {CONFIG}"
            )
        if not self.folder.is_dir():
            if not (isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(name_or_folder)):
                raise FileNotFoundError(f"from_pretrained: there is no folder {self.folder}")
            self._name = name_or_folder
            self._fetch([CONFIG, GENERATION, INDEX])
        if not (self.folder / CONFIG).is_file():
            raise FileNotFoundError(f"from_pretrained: {name_or_folder} has no {CONFIG}")

    def settings(self, name: str) -> Settings | None:
        path = self.folder / name
        return Settings.read(path) if path.is_file() else None

    def weights(self) -> list[Path]:
        """As in transformers, a single file goes before an index of shards."""
        index = None if (self.folder / WEIGHTS).is_file() else self.settings(INDEX)
        names = [WEIGHTS] if index is None else _shards(index)
        if self._name:
            self._fetch(names)
        for name in names:
            if not (self.folder / name).is_file():
                raise FileNotFoundError(
                    f"from_pretrained: {self._name or self.folder} has no {name}; "
                    "only safetensors files are read, never pickles"
                )
        return [self.folder / name for name in names]

    def _fetch(self, names: Sequence[str]) -> None:
        try:
            from huggingface_hub import snapshot_download
        except ImportError:
            raise RuntimeError(
                f"from_pretrained: there is no folder {self._name}, and to download it as a model "
                "needs huggingface_hub: pip install 'mila-py[models]'"
            ) from None
        try:
            found = snapshot_download(
                self._name, revision=self._revision, allow_patterns=list(names)
            )
        except Exception as error:  # Which kinds there are depends on the hub's HTTP library.
            reason = " ".join(str(error).split())
            raise OSError(
                f"from_pretrained: {self._name} is no folder, and the hub did not give it: {reason}"
            ) from error
        self.folder = Path(str(found))


def _shards(index: Settings) -> list[str]:
    names = list(index.section("weight_map").values.values())
    for name in names or [None]:
        if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+\.safetensors", name)):
            raise ValueError(
                f"{index.where}: weight_map must name safetensors files beside it, got {name!r}"
            )
    return sorted(set(names))
