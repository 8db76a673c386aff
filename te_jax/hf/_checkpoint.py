"""The files of a checkpoint and the tensors in them, each fetched when first needed."""

import functools
import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import safetensors

from te_jax.hf._sources import Folder, Repository

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
# What torch.compile, DDP, FSDP and activation checkpointing put into names, at any depth.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# The language model's layers, whether it was saved bare, with a head or beside a vision model.
_NAME = re.compile(
    r"(?P<prefix>(?:(?:backbone|language_model|llm|model|model\.decoder|thinker|transformer)\.)*"
    r"(?:layers|blocks)\.(?P<layer>\d+)\.)(?P<module>[^.]+)\.(?P<rest>.+)"
)


class Tensor(NamedTuple):
    path: Path
    offset: int
    dtype: str  # as safetensors names it, such as "BF16"
    shape: tuple[int, ...]


class Checkpoint:
    """A checkpoint's JSON files and tensors."""

    def __init__(self, source: Folder | Repository) -> None:
        self.source = source
        self._opened: dict[str, dict[str, Tensor]] = {}

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.path(name)
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}")
        return content

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The file of every tensor, by the tensor's name."""
        if self._is_single_file():
            return dict.fromkeys(self._contents(_SINGLE_FILE), _SINGLE_FILE)
        if self.source.find(_INDEX_FILE) is None:
            raise FileNotFoundError(
                f"Found no {_SINGLE_FILE}, and no shards: {self.source.name} has no {_INDEX_FILE}"
            )
        weight_map = self.read_json(_INDEX_FILE).get("weight_map")
        index = f"{_INDEX_FILE} in {self.source.name}"
        if not isinstance(weight_map, dict):
            raise ValueError(f"{index} has no weight_map")
        for name, file in weight_map.items():
            if not (isinstance(file, str) and _stays_inside(file)):
                raise ValueError(
                    f"{index} puts {name} in {json.dumps(file)}, "
                    "which is not the name of a file inside the checkpoint"
                )
        return weight_map

    @functools.cached_property
    def layers(self) -> dict[int, dict[str, re.Match[str]]]:
        """The names of each transformer layer's tensors, with their parts."""
        layers: dict[int, dict[str, re.Match[str]]] = {}
        for name in self.files:
            if match := parse_name(name):
                layers.setdefault(int(match["layer"]), {})[name] = match
        return layers

    def weight_files(self) -> list[str]:
        """The files that hold the tensors, and any index of them."""
        return [*sorted(set(self.files.values())), *[_INDEX_FILE] * (not self._is_single_file())]

    def tensor(self, name: str) -> Tensor:
        tensor = self._contents(self.files[name]).get(name) if name in self.files else None
        if tensor is None:
            raise ValueError(f"{self.source.name} lacks the tensor {name}")
        return tensor

    def opened_tensors(self) -> list[str]:
        """The names of all that the files opened so far hold."""
        return [name for tensors in self._opened.values() for name in tensors]

    def _is_single_file(self) -> bool:
        """As in transformers, the single file wins if there are shards too."""
        try:
            return self.source.find(_SINGLE_FILE) is not None
        except OSError:
            # With the Hub out of reach, a cached index is the only sign that there are shards.
            if self.source.is_on_disk(_INDEX_FILE):
                return False
            raise

    def _contents(self, file: str) -> dict[str, Tensor]:
        if file not in self._opened:
            self._opened[file] = _list_tensors(self.path(file))
        return self._opened[file]

    def path(self, file: str) -> Path:
        path = self.source.find(file)
        if path is None:
            raise FileNotFoundError(f"{self.source.name} has no {file}")
        return path


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def parse_name(name: str) -> re.Match[str] | None:
    """The `layer`, the `module` and the `rest` of a tensor's name, if it is in a layer."""
    return _NAME.fullmatch(unwrapped(name))


def _stays_inside(file: str) -> bool:
    """Judges by the name alone, since the Hub's cache is made of links to another folder."""
    path = PureWindowsPath(file)  # It knows both kinds of slash.
    return bool(path.parts) and not path.anchor and ".." not in path.parts and file.isprintable()


def _list_tensors(path: Path) -> dict[str, Tensor]:
    """Where a file's tensors lie. safetensors checks the file, but cannot give FP8 to NumPy."""
    try:
        with safetensors.safe_open(path, framework="numpy") as checked:
            names = checked.keys()
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    entries = {name: header[name] for name in names}
    return {
        name: Tensor(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in entries.items()
    }
