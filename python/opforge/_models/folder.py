"""A checkpoint's files, on disk or on the hub."""

import warnings
from os import PathLike
from pathlib import Path

from opforge._fields import Fields


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @staticmethod
    def open(
        model: str | PathLike[str], revision: str | None = None, cache_dir: str | None = None
    ) -> "Folder":
        path = Path(model).expanduser()
        if path.is_dir():
            return Folder(path)
        if path.exists() or not isinstance(model, str) or model.startswith(("/", ".", "~")):
            raise ValueError(f"the model must be a folder or a hub name, but {path} is no folder")
        return HubFolder(model, revision, cache_dir)

    def find(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).is_file() else None

    def fields(self, name: str) -> Fields:
        """Of a JSON file, which is empty if it is not there."""
        path = self.find(name)
        return Fields.of_file(path) if path else Fields({}, str(self.path / name))


class HubFolder(Folder):
    """Fetches files by name as they are asked for, since a mirror may serve no listing. All come
    from the commit that config.json did."""

    def __init__(self, name: str, revision: str | None, cache_dir: str | None) -> None:
        from huggingface_hub import constants, hf_hub_download

        try:
            config = hf_hub_download(name, "config.json", revision=revision, cache_dir=cache_dir)
            super().__init__(Path(config).parent)
        except Exception as error:  # Its errors share no base class.
            raise ValueError(
                f"{name!r} is no folder, and could not be fetched from the hub: {first_line(error)}"
            ) from error
        self._name, self._cache_dir, self._is_offline = name, cache_dir, constants.HF_HUB_OFFLINE

    def find(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        if (path := super().find(name)) or self._is_offline:
            return path
        try:
            return Path(
                hf_hub_download(
                    self._name, name, revision=self.path.name, cache_dir=self._cache_dir
                )
            )
        except errors.EntryNotFoundError as error:
            answer = getattr(error, "response", getattr(error.__cause__, "response", None))
            if answer is None or answer.status_code not in (403, 404):
                self._is_offline = True
                warnings.warn(
                    f"opforge: the hub did not answer for {name!r}, so only the files of "
                    f"{self._name!r} that are in the cache are used",
                    stacklevel=2,
                )
            return None
        except Exception as error:
            raise ValueError(
                f"{name!r} of {self._name!r} could not be fetched: {first_line(error)}"
            ) from error
