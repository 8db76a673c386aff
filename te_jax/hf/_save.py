"""`save_moe`: copies a checkpoint, and writes new values over some layers' bytes in the copy."""

import collections
import contextlib
import functools
import operator
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub.utils import tqdm
from jax.experimental import multihost_utils

import te_jax as te
from te_jax._src.core import checks
from te_jax._src.experts.params import is_pair
from te_jax._src.formats.quantized import is_quantized
from te_jax._src.layer.params import as_moe_params
from te_jax.hf._checkpoint import Checkpoint
from te_jax.hf._formats import Weights, as_slice
from te_jax.hf._layout import Layout, Parameter
from te_jax.hf._load import QUIET_SECONDS
from te_jax.hf._sources import Folder, open_source

_CONFIG = "config.json"
# Hidden files, and other copies of the weights, which would still have the old layers.
_KINDS = "bin", "ckpt", "gguf", "h5", "msgpack", "onnx", "pt", "pth", "safetensors"
_LEFT_OUT = (".*", "*/.*", *(f"*.{kind}{end}" for kind in _KINDS for end in ("", ".index.json")))


def save_moe(
    destination: str | os.PathLike[str],
    source: str | os.PathLike[str],
    layers: Mapping[int, te.MoEParams],
    *,
    requantize: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
) -> None:
    """Writes the checkpoint `source` with some of its MoE layers replaced.

    The new values take the names, layout and dtypes of the old, and every other byte stays. With
    several processes, all must call it, and the first writes.

    Args:
      destination: A folder that is empty or not there yet. It appears only once it is whole.
      source: As in `load_moe`. It is only read.
      layers: Parameters by their layer's number, sharded or not, with the gate joined or separate.
      requantize: Whether weights that a quantised source cannot hold are rounded to its format.
        That loses most of a small change, so by default they are an error.
      revision: As in `load_moe`.
      token: As in `load_moe`.

    Raises:
      FileExistsError: `destination` holds something.
      ValueError: Parameters do not fit their layer, or the source's format.
    """
    if not isinstance(layers, Mapping):
        raise TypeError(
            f"layers must map layers' numbers to MoEParams; got {type(layers).__name__}"
        )
    layers = {operator.index(number): layers[number] for number in sorted(layers)}
    writer = _Writer(Path(destination).expanduser(), checks.as_bool("requantize", requantize))
    with contextlib.closing(writer):
        _in_first_process(
            lambda: writer.start(Checkpoint(open_source(source, revision, token)), layers)
        )
        for number in tqdm(layers, desc="Writing layers", delay=QUIET_SECONDS):
            on_host = jax.tree.map(_to_host, layers[number])
            _in_first_process(functools.partial(writer.write, number, on_host))
        _in_first_process(writer.finish)


class _Writer:
    """Works in a hidden folder beside the destination, which has no config.json until the end."""

    def __init__(self, destination: Path, requantize: bool) -> None:
        self._destination, self._requantize = destination.resolve(), requantize
        self._scratch: Path | None = None

    def start(self, source: Checkpoint, layers: Mapping[int, te.MoEParams]) -> None:
        """Checks all that it can, and then copies the files."""
        target = self._destination
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise FileExistsError(
                f"{target} is not an empty folder, and save_moe overwrites nothing"
            )
        self._config_json, self._config = source.read_json(_CONFIG), source.path(_CONFIG)
        for number, params in layers.items():
            layout = self._layout(source, number, params)
            check = functools.partial(as_moe_params, config=layout.config, is_gated=layout.is_gated)
            try:
                jax.eval_shape(check, params)
            except ValueError as error:
                raise ValueError(f"For layer {number} of {source.source.name}: {error}") from None

        others = source.source.files_besides(_LEFT_OUT) - {_CONFIG}
        target.parent.mkdir(parents=True, exist_ok=True)
        self._scratch = Path(tempfile.mkdtemp(".partial", f".{target.name}.", target.parent))
        self._folder = self._scratch / "checkpoint"  # Unlike its parent, it is not private.
        names = [*source.weight_files(), *sorted(others)]
        for name in tqdm(names, desc="Copying files", delay=QUIET_SECONDS):
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.path(name), self._folder / name)
        self._copy = Checkpoint(Folder(str(self._folder)))

    def write(self, number: int, params: te.MoEParams) -> None:
        layout = self._layout(self._copy, number, params)
        # The gate and the up projection may lie in one matrix, and share its scales.
        matrices: dict[tuple[Weights, int], list[Any]] = collections.defaultdict(list)

        def add(parameter: Parameter, array: Any) -> None:
            for expert, parts in enumerate(parameter.matrices):
                start = 0
                for part in parts:
                    own = slice(start, start := start + len(part.rows))
                    read = functools.partial(_rows_of, parameter, array, expert, own)
                    matrices[part.weights, part.expert].append((part.rows, read))

        jax.tree.map(add, layout.params, _with_tuples(params))
        for (weights, expert), readers in matrices.items():
            pieces = [(rows, read()) for rows, read in readers]
            matrix = np.empty(weights.shape, pieces[0][1].dtype)
            for rows, piece in pieces:
                matrix[as_slice(rows)] = piece
            weights.write(expert, matrix, self._requantize)

    def finish(self) -> None:
        shutil.copyfile(self._config, self._folder / _CONFIG)
        for path in filter(Path.is_file, self._folder.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file)  # Otherwise the new name could reach the disk before the contents.
        self._folder.rename(self._destination)

    def close(self) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch)

    def _layout(self, checkpoint: Checkpoint, number: int, params: te.MoEParams) -> Layout:
        if not isinstance(params, te.MoEParams):
            raise TypeError(f"Layer {number} must be a MoEParams; got {type(params).__name__}")
        return Layout(checkpoint, self._config_json, number, is_pair(params.experts.wi))


def _with_tuples(params: te.MoEParams) -> te.MoEParams:
    """A pair may have come back from storage as a list."""

    def is_list(node: Any) -> bool:
        return isinstance(node, list)

    return jax.tree.map(
        lambda node: tuple(node) if is_list(node) else node, params, is_leaf=is_list
    )


def _rows_of(parameter: Parameter, array: Any, expert: int, outputs: slice) -> np.ndarray:
    """Some outputs of one expert's matrix, as a checkpoint has them: [outputs, inputs]."""
    if parameter.is_routed:
        array = jax.tree.map(operator.itemgetter(expert), array)
    if is_quantized(array):
        with jax.set_mesh(None):
            array = np.asarray(array.dequantize())
    rows = (array[:, None] if parameter.is_vector else array.T)[outputs]
    if (scales := parameter.input_scales) is None:
        return rows
    if rows[:, scales == 0].any():
        raise ValueError("The source's router.scale has a zero where the new router does not")
    return rows.astype(np.float32) / np.where(scales == 0, np.float32(1), scales)


def _to_host(array: Any) -> np.ndarray:
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    # An array keeps its host copy for as long as it lives, so this reads a short-lived one.
    with jax.set_mesh(None):
        array = jnp.copy(array)
        if array.is_fully_addressable:
            return np.asarray(array)
        return multihost_utils.process_allgather(array, tiled=True)


def _in_first_process(step: Callable[[], None]) -> None:
    """If it fails, every process raises. The others would wait for the first for good."""
    if jax.process_count() == 1:
        return step()
    failed = True
    try:
        if jax.process_index() == 0:
            step()
        failed = False
    finally:
        with jax.set_mesh(None):
            failed = bool(multihost_utils.broadcast_one_to_all(np.int32(failed)))
    if failed:
        raise RuntimeError("save_moe failed in process 0, whose error says why")
