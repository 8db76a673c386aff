"""Where a checkpoint's files come from: a folder, or one commit of a repository on the Hub."""

import fnmatch
import os
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

_NO_REPOSITORY = (
    errors.HFValidationError,
    errors.RepositoryNotFoundError,
    errors.RevisionNotFoundError,
)


class Folder:
    def __init__(self, name: str) -> None:
        self.name = name

    def find(self, file: str) -> Path | None:
        """The file's path, or None if there is no such file."""
        path = Path(self.name, file)
        return path if path.is_file() else None

    def is_on_disk(self, file: str) -> bool:
        return self.find(file) is not None

    def files_besides(self, patterns: Sequence[str]) -> set[str]:
        """The names of the files that match none of `patterns`."""
        paths = filter(Path.is_file, Path(self.name).rglob("*"))
        names = {path.relative_to(self.name).as_posix() for path in paths}
        return names.difference(*(fnmatch.filter(names, pattern) for pattern in patterns))


class Repository:
    """The commit that `revision` names now. Its branch may move while we download."""

    def __init__(self, name: str, revision: str | None, token: str | bool | None) -> None:
        self.name, self._token = name, token
        try:
            config = self._download("config.json", revision)
        except OSError as error:  # The name may be a mistyped folder's.
            raise type(error)(f"{name} is not a folder, and {error}") from error.__cause__
        if config is None:
            raise FileNotFoundError(f"{name} on the Hugging Face Hub has no config.json")
        # The cache keeps a commit's files in a folder named after it, so this works offline too.
        self._commit = config.parent.name

    def find(self, file: str) -> Path | None:
        """The file's path in the cache, or None if the Hub says that there is no such file."""
        if self._look_up(file) is huggingface_hub._CACHED_NO_EXIST:
            return None
        return self._download(file, self._commit)

    def is_on_disk(self, file: str) -> bool:
        return isinstance(self._look_up(file), str)

    def files_besides(self, patterns: Sequence[str]) -> set[str]:
        snapshot = huggingface_hub.snapshot_download(
            self.name, revision=self._commit, token=self._token, ignore_patterns=list(patterns)
        )
        return Folder(snapshot).files_besides(patterns)

    def _look_up(self, file: str) -> object:
        return huggingface_hub.try_to_load_from_cache(self.name, file, revision=self._commit)

    def _download(self, file: str, revision: str | None) -> Path | None:
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self.name, file, revision=revision, token=self._token
                )
            )
        except Exception as error:  # Each of the Hub's HTTP clients has errors of its own.
            # This one says "check your connection", whatever went wrong.
            is_vague = isinstance(error, errors.LocalEntryNotFoundError)
            cause = (is_vague and error.__cause__) or error
            is_missing = type(cause) in _NO_REPOSITORY  # A gated one's error is a subclass.
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status == 404 and not is_missing:
                return None
            raise (FileNotFoundError if is_missing else OSError)(
                f"te_jax could not fetch {file} of {self.name} from the Hugging Face Hub: "
                f"{type(cause).__name__}: {str(cause).strip()}"
            ) from error


def open_source(
    source: str | os.PathLike[str], revision: str | None, token: str | bool | None
) -> Folder | Repository:
    name = os.path.expanduser(source)
    if os.path.isdir(name):
        if revision is not None:
            raise ValueError(
                f"revision={revision!r} is for a repository on the Hub, but {name} is a folder"
            )
        return Folder(name)
    if not isinstance(source, str) or os.path.exists(name):
        raise FileNotFoundError(f"{name} is not a folder; give config.json's folder")
    return Repository(name, revision, token)
