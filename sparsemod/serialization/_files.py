"""Checkpoints on disk: safetensors, and the metadata of ``torch.distributed.checkpoint``."""

from __future__ import annotations

import contextlib
import glob
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor


def is_distributed(path: Path) -> bool:
    return (path / ".metadata").is_file()


def distributed_sizes(folder: Path) -> dict[str, torch.Size]:
    """The size of each tensor in a distributed checkpoint. No tensor is read."""
    from torch.distributed.checkpoint import FileSystemReader  # It takes a second.

    try:
        entries = FileSystemReader(folder).read_metadata().state_dict_metadata
    except Exception as error:  # Unpickling can raise anything.
        raise ValueError(f"{folder / '.metadata'} is damaged: {error!r}.") from error
    return {key: entry.size for key, entry in entries.items() if hasattr(entry, "size")}


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The tensors in one file, or in the shards that a folder holds."""
    shards = _shards(path) if path.is_dir() else [path]
    for shard in shards:
        if not shard.is_file():
            raise FileNotFoundError(f"The checkpoint needs the file {shard}, which is not there.")
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError as error:
        raise ImportError(f"Reading {path} needs `pip install safetensors`.") from error
    state: dict[str, Tensor] = {}
    for shard in shards:
        try:
            tensors = load_file(shard)
        except SafetensorError as error:
            raise ValueError(
                f"{shard} is truncated, or no safetensors file: {error}. For a file that "
                "`torch.save` wrote, pass `checkpoint=torch.load(file)`."
            ) from error
        if repeated := state.keys() & tensors.keys():
            raise ValueError(
                f'"{min(repeated)}" is in {shard} and in another file there, so the folder holds '
                "more than one checkpoint. Pass one file, or move the others."
            )
        state |= tensors
    return state


def _shards(folder: Path) -> list[Path]:
    def visible(pattern: str) -> list[Path]:  # macOS leaves a "._" file beside each that it copies.
        return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))

    files, indexes = visible("*.safetensors"), visible("*.safetensors.index.json")
    # Saving into one file leaves the index of earlier shards behind.
    if len(indexes) == 1 and folder / indexes[0].name.removesuffix(".index.json") not in files:
        return [folder / name for name in _listed_in(indexes[0])]
    if not files:
        raise FileNotFoundError(
            f"{folder} holds neither safetensors files nor the `.metadata` of a distributed "
            "checkpoint. For a file that `torch.save` wrote, pass `checkpoint=torch.load(file)`."
        )
    return [folder / "model.safetensors"] if folder / "model.safetensors" in files else files


def _listed_in(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        strays = [name for name in names if Path(name).name != name]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f'{index} must be JSON whose "weight_map" gives the file of each key: {error!r}.'
        ) from error
    if strays:
        raise ValueError(f"{index} must name files beside itself, but names {strays[0]!r}.")
    return names


@contextlib.contextmanager
def replacing_shards(folder: Path, variant: str | None) -> Iterator[None]:
    """Keep the shards that `folder` holds out of the way of a save, and put them back if it fails.

    The values and the pattern of a weight may lie in two shards, and no reader can tell that those
    come from two saves. So the folder never holds shards of both. If the process is killed, it
    holds no checkpoint that opens, and the earlier one is in its subfolder ``earlier-save-*``.
    """
    infix = f".{variant}" if variant else ""
    index = folder / f"model.safetensors.index{infix}.json"
    numbered = f"model{glob.escape(infix)}-?????-of-?????.safetensors"

    def saved() -> list[Path]:
        """The index comes first: while it is there, so is all else."""
        return [index, folder / "config.json", *folder.glob(numbered)]

    if not any(folder.glob(numbered)):
        yield
        return
    earlier, has_begun = saved(), False
    aside = Path(tempfile.mkdtemp(prefix="earlier-save-", dir=folder))
    try:
        _move(earlier, folder, aside)
        has_begun = True
        yield
    except BaseException as error:
        if not _is_whole(index):  # It is written last. What fails later, as an upload, undoes none.
            for file in saved() if has_begun else ():
                file.unlink(missing_ok=True)
            _move(earlier[::-1], aside, folder)
        shutil.rmtree(aside)
        if isinstance(error, FileNotFoundError) and any(f.name in str(error) for f in earlier[2:]):
            raise FileNotFoundError(
                f"A save cannot replace the shards in {folder} while the model reads from them, "
                'as it does with "disk" in its `device_map`. Save into another folder.'
            ) from error
        raise
    shutil.rmtree(aside)


def _move(files: list[Path], source: Path, target: Path) -> None:
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            (source / file.name).replace(target / file.name)


def _is_whole(index: Path) -> bool:
    try:
        return bool(_listed_in(index))
    except (OSError, ValueError):
        return False
