"""The files of a checkpoint, in a folder or on the Hub, each fetched when first needed."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub import errors

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


class Checkpoint(contextlib.ExitStack):
    """A checkpoint's JSON files and tensors. Leaving the context closes what was opened."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        super().__init__()
        self.source = os.path.expanduser(source)
        self._revision = revision
        self._is_folder = os.path.isdir(self.source)
        if not self._is_folder and (not isinstance(source, str) or os.path.exists(self.source)):
            raise FileNotFoundError(f"{self.source} is not a folder; give config.json's folder")
        self._open_files: dict[str, Any] = {}

    def read_json(self, name: str) -> dict[str, Any]:
        path = self._path(name)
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
        with contextlib.suppress(FileNotFoundError):
            return dict.fromkeys(self._open(_SINGLE_FILE).keys(), _SINGLE_FILE)
        try:
            weight_map = self.read_json(_INDEX_FILE).get("weight_map")
        except FileNotFoundError as error:
            raise FileNotFoundError(f"Found no {_SINGLE_FILE}, and no shards: {error}") from None
        if not isinstance(weight_map, dict):
            raise ValueError(f"{_INDEX_FILE} in {self.source} has no weight_map")
        return weight_map

    def stored_dtype(self, name: str) -> str:
        """The tensor's dtype as safetensors names it, such as "BF16"."""
        return str(self._file_of(name).get_slice(name).get_dtype())

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """The tensor as it is stored, which must have `shape`."""
        file = self._file_of(name)
        stored_shape = file.get_slice(name).get_shape()
        if tuple(stored_shape) != shape:
            raise ValueError(
                f"{name} in {self.source} has shape {stored_shape}, "
                f"but config.json implies {list(shape)}"
            )
        return np.asarray(file.get_tensor(name))

    def _file_of(self, name: str) -> Any:
        if name not in self.files:
            raise ValueError(f"{self.source} lacks the tensor {name}")
        return self._open(self.files[name])

    def _open(self, name: str) -> Any:
        if name not in self._open_files:
            self._open_files[name] = self.enter_context(_open_tensors(self._path(name)))
        return self._open_files[name]

    def _path(self, name: str) -> Path:
        if self._is_folder:
            path = Path(self.source, name)
            if not path.is_file():
                raise FileNotFoundError(f"{self.source} has no {name}")
            return path
        try:
            return Path(huggingface_hub.hf_hub_download(self.source, name, revision=self._revision))
        except (
            errors.HFValidationError,
            errors.HfHubHTTPError,
            errors.EntryNotFoundError,
        ) as error:
            raise FileNotFoundError(
                f"{self.source} is not a folder, and the Hugging Face Hub gave no {name} for it: "
                f"{error}"
            ) from error


@contextlib.contextmanager
def _open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from None
