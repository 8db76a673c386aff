"""The files of a checkpoint, in a folder or on the Hub, each fetched when first needed."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub import errors
from jax.typing import DTypeLike

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_HUB_ERRORS = (errors.HFValidationError, errors.HfHubHTTPError, errors.EntryNotFoundError)


class _Tensor(NamedTuple):
    path: Path
    offset: int
    dtype: str  # as safetensors names it, such as "BF16"
    shape: tuple[int, ...]


class Checkpoint:
    """A checkpoint's JSON files and tensors."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        self.source = os.path.expanduser(source)
        self._revision = revision
        self._is_folder = os.path.isdir(self.source)
        if not self._is_folder and (not isinstance(source, str) or os.path.exists(self.source)):
            raise FileNotFoundError(f"{self.source} is not a folder; give config.json's folder")
        self._contents = functools.cache(lambda name: _list_tensors(self._path(name)))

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
            return dict.fromkeys(self._contents(_SINGLE_FILE), _SINGLE_FILE)
        try:
            weight_map = self.read_json(_INDEX_FILE).get("weight_map")
        except FileNotFoundError as error:
            raise FileNotFoundError(f"Found no {_SINGLE_FILE}, and no shards: {error}") from None
        if not isinstance(weight_map, dict):
            raise ValueError(f"{_INDEX_FILE} in {self.source} has no weight_map")
        return weight_map

    def read(
        self, name: str, shape: tuple[int, ...], dtypes: Mapping[str, DTypeLike]
    ) -> np.ndarray:
        """The tensor as it is stored, which must be with `shape` and as one of `dtypes`."""
        tensor = self._contents(self.files[name]).get(name) if name in self.files else None
        if tensor is None:
            raise ValueError(f"{self.source} lacks the tensor {name}")
        if tensor.dtype not in dtypes:
            raise NotImplementedError(
                f"{name} in {self.source} is stored as {tensor.dtype}, "
                f"and te_jax reads it only as {', '.join(dtypes)}"
            )
        if tensor.shape != shape:
            raise ValueError(
                f"{name} in {self.source} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        dtype = np.dtype(dtypes[tensor.dtype])
        return np.fromfile(tensor.path, dtype, math.prod(shape), offset=tensor.offset).reshape(
            shape
        )

    def _path(self, name: str) -> Path:
        if self._is_folder:
            path = Path(self.source, name)
            if not path.is_file():
                raise FileNotFoundError(f"{self.source} has no {name}")
            return path
        try:
            return Path(huggingface_hub.hf_hub_download(self.source, name, revision=self._revision))
        except _HUB_ERRORS as error:
            raise FileNotFoundError(
                f"{self.source} is not a folder, and the Hugging Face Hub gave no {name} for it: "
                f"{error}"
            ) from error


def _list_tensors(path: Path) -> dict[str, _Tensor]:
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
        name: _Tensor(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in entries.items()
    }
