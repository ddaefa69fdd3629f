"""A folder's fits: a file in PrimX's layout for each mesh, named by a hash of the mesh's files and the settings."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from common.core import ranks
from common.core.errors import UserError, reading, require
from common.data.prepared import Prepared, Recipe, digest_of, prepare
from common.data.primitive_fitting import fit_mesh
from common.data.splits import find_files
from common.formats import meshes, primx

FIT_VERSION = 1  # part of the key: raise it when a change to the fitting should replace old fits


def _fit_file(cache: Path, count: int, source: Path, assets: meshes.Assets) -> tuple[Path, int, memoryview | None]:
    if source.suffix.lower() == ".pt":
        return source, len(primx.read_primitives(source)[0].srt), None
    with reading(source):
        mesh = meshes.read_mesh(source, assets)
        settings = f"{digest_of(source.read_bytes())} {count} {FIT_VERSION}"
        file = cache / f"{digest_of(settings.encode(), *assets.values())}.pt"
        with suppress(UserError):  # it is not there, or damaged
            return file, len(primx.read_primitives(file)[0].srt), None
        return file, count, primx.encode_primitives(*fit_mesh(mesh, count))


def fitting(cache: Path, count: int) -> Recipe:
    return Recipe(cache, f"primitives {count} {FIT_VERSION}", partial(_fit_file, cache, count))


def fit_folder(root: Path, cache: Path, count: int) -> dict[str, Prepared]:
    """The fit of each mesh below `root`, by its name there. PrimX's own files are their own fits."""
    sources = ranks.on_first_rank(partial(find_files, root, (*meshes.SUFFIXES, ".pt")))
    require(sources, f"{root} holds no meshes ({' '.join(meshes.SUFFIXES)}) and no fitted primitives (.pt)")
    fits = prepare(fitting(cache, count), root, sources)
    lacking = [(source, fit.absent) for source, fit in fits.items() if fit.absent]
    for source, absent in lacking[:10]:
        ranks.warn(f"{source}: {', '.join(absent)} not found or not readable; plain colours stand in")
    if lacking[10:]:
        ranks.warn(f"{len(lacking[10:]):,} more meshes lack a texture or material")
    return {str(source.relative_to(root)): fit for source, fit in fits.items()}
