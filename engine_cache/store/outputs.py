"""Files that a user asks for outside the cache: plans, graphs, bundles and tables."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from engine_cache.errors import write_error
from engine_cache.store.entries import sync


def require_place_for(destination: Path) -> None:
    """Refuse, before slow work, a path that plainly can't be written. This makes nothing."""
    path = Path(os.path.realpath(destination))
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))  # noqa: PTH110
    folder = path.parent if nearest == path else nearest
    if nearest == path and not path.is_file():
        problem = "it is not a plain file"
    elif not folder.is_dir():
        problem = f"{folder} is not a folder"
    elif not os.access(folder, os.W_OK | os.X_OK):
        problem = f"{folder} is not writable"
    elif len(os.fsencode(path.name)) > os.pathconf(folder, "PC_NAME_MAX"):
        problem = "its name is too long"
    else:
        return
    raise write_error(destination, OSError(problem))


@contextlib.contextmanager
def replacing(destination: Path) -> Iterator[Path]:
    """Yield a path to write, which then takes the destination's place whole, or not at all."""
    destination = Path(os.path.realpath(destination))
    if destination.exists() and not destination.is_file():
        raise OSError("it is not a plain file")
    destination.parent.mkdir(parents=True, exist_ok=True)
    aside = destination.with_name(f".engine-cache-{os.urandom(6).hex()}.tmp")
    try:
        yield aside
        sync(aside)
        aside.replace(destination)
    finally:
        aside.unlink(missing_ok=True)


def copy_model(files: list[Path], destination: Path) -> None:
    """Replace nothing until a model and its weights have both arrived, and the model last."""
    if len(files) > 1 and destination.is_symlink():
        raise OSError("it is a link, and this model's weights would not lie beside its target")
    with contextlib.ExitStack() as stack:
        for file in files:
            require_place_for(place := destination.with_name(file.name))
            # A renamed file would keep the cache's group.
            shutil.copyfile(file, stack.enter_context(replacing(place)))
