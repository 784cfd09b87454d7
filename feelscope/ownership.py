"""Which files are feelscope's. No command replaces or deletes any other.

A stored file is known by its name and a mark in its contents. Pages, tables and figures have
common names and invite editing, so their folder lists a hash of each.
"""

import hashlib
import mmap
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from feelscope.errors import UserError
from feelscope.files import LOCK, TEMPORARY, read_json, write_json

BLOCK_FILES = "[0-9a-f]" * 32 + ".safetensors"
RECORD, TENSORS, ANYTHING, NOTHING = rb'"format": ?\d', rb'"__metadata__"', b"", rb"\A\Z"
STORED = {
    **dict.fromkeys(["run.json", "judge.json", "plan.json", "tiles.json", "study.json"], RECORD),
    **dict.fromkeys(["calibration.json", "*.control*.json", "*.journal"], RECORD),
    ".feelscope-*.json": RECORD,
    **dict.fromkeys(["verdicts.jsonl", "loss.jsonl"], rb'\A\{"conversation":'),
    **dict.fromkeys([BLOCK_FILES, "*.sums"], TENSORS),
    **dict.fromkeys(["directions/*/*.safetensors", "references/*/*.safetensors"], rb"corpus_file"),
    **dict.fromkeys([LOCK, ".*.lock", "overwriting"], NOTHING),
    **dict.fromkeys(["seed-*/check.toml", "seed-*/study.toml", "seed-*/relearning.json"], ANYTHING),
    "seed-*/models/*/adapter_config.json": ANYTHING,
    "seed-*/models/*/adapter_model.safetensors": ANYTHING,
    "batches.jsonl": rb'\A\{"time":',
    "requests.jsonl": rb'\A\{"of":',
    "branches.json": rb'"arms":',
    "steering.safetensors": rb'"interventions"',
    "*.neutral.jsonl": rb'"written_by":',
    "*.h5": rb"contents_hash",
    TEMPORARY: ANYTHING,
}
# Anybody's file can look like these, so the record beside them decides.
RECORDED_IN = {"conversations.jsonl": "run.json", "stories.jsonl": "stories.journal"}

TABLES = ["summary", "turns", "findings", "verdicts", "floor", "sweeps", "clamps", "thoughts"]
PICTURES = [f"{x}.{kind}" for x in ("layers", "summary", "cosines") for kind in ("png", "svg")]
# The files that each command may draw, and how to know them in a folder that has no list.
DRAWN = {
    "report": {"index.html": rb"<title>feelscope( pilot)?: "}
    | {f"{name}.csv": rb"\Arun,model,protocol,condition,judge," for name in TABLES},
    "check": {"scores.csv": rb"\A[^\n]*,control_auc\b", "summary.txt": rb"\ALayer \d+\n.*promotes"}
    | {"cosines.csv": rb"\Adirection,other,cosine", "tokens.csv": rb"\Adirection,rank,token"}
    | dict.fromkeys(PICTURES, rb"matplotlib\.org"),
    "calibration": dict.fromkeys(["calibration.csv", "layers.csv"], rb"\Aorganism,seed,")
    | dict.fromkeys(PICTURES[:2], rb"matplotlib\.org"),
}


def is_own(path: Path) -> bool:
    """Whether a file is ours. One that a crash has emptied, zeroed or cut short still counts."""
    if record := RECORDED_IN.get(path.name):
        return is_own(path.with_name(record))
    mark = next((mark for name, mark in STORED.items() if path.match(name)), None)
    if mark is None or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(16)
    return b'{\n  "format": '.startswith(head) or not any(head) or _bears(path, mark)


def require_own(*paths: Path) -> None:
    """Refuse any of these files that exists and is not ours, before it is replaced or deleted."""
    _refuse([path for path in paths if os.path.lexists(path) and not is_own(path)])


def remove_own(folder: Path) -> None:
    """Delete our files under a folder, and the folders that this empties. No link is followed."""
    if folder.is_symlink():
        return folder.unlink()
    if not folder.is_dir():
        return None
    inside = sorted(folder.iterdir())
    own = [path for path in inside if is_own(path)]
    for path in filter(Path.is_dir, inside):
        remove_own(path)
    for path in sorted(own, key=lambda x: x.suffix == ".json"):  # records last, in case of a kill
        path.unlink()
    with suppress(OSError):
        folder.rmdir()


def require_drawable(folder: Path, kind: str, names: Iterable[str] = ()) -> dict[str, list[str]]:
    """Refuse a folder in which `kind` would meet another's files. Returns its own, with hashes.

    `names` are its files, where the user chooses what they are called.
    """
    require_own(_list_path(folder, kind))
    earlier = _listed(folder, kind) or _unlisted(folder, kind)
    own = {name: hashes for name, hashes in earlier.items() if _hash(folder / name) in hashes}
    names = DRAWN.get(kind, names)
    _refuse([folder / x for x in names if x not in own and os.path.lexists(folder / x)])
    return own


@contextmanager
def redrawn(folder: Path, kind: str) -> Iterator[Path]:
    """Yield an empty folder, whose files then replace those that `kind` drew in `folder` before.

    Hold the lock of `folder`. A refusal or a failure leaves the earlier files as they were.
    """
    own, new = require_drawable(folder, kind), _list_path(folder, kind).with_suffix(".new")
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir(parents=True)
    try:
        yield new
        drawn = {str(x.relative_to(new)): [_hash(x)] for x in new.rglob("*") if x.is_file()}
        taken = [name for name in drawn.keys() - own if os.path.lexists(folder / name)]
        _refuse([folder / name for name in taken if _hash(folder / name) not in drawn[name]])
        for name in drawn:
            (folder / name).parent.mkdir(exist_ok=True)
        # Until all are moved, a file may be in either version.
        _list(folder, kind, drawn | {name: x + drawn.get(name, []) for name, x in own.items()})
        for name in own.keys() - drawn:
            (folder / name).unlink()
        for name in sorted(drawn, key=lambda x: x.endswith(".html")):  # the page marks the end
            shutil.move(new / name, folder / name)
        _list(folder, kind, drawn)
    finally:
        shutil.rmtree(new)


def altered(folder: Path, kind: str) -> list[Path]:
    """The files that `kind` drew in a folder, and that have since been changed or removed."""
    listed = _listed(folder, kind)
    return [folder / name for name, hashes in listed.items() if _hash(folder / name) not in hashes]


def _refuse(paths: list[Path]) -> None:
    if paths:
        names, them = ", ".join(map(str, sorted(paths)[:5])), "them" if paths[1:] else "it"
        names += f" and {len(paths) - 5} more" * (len(paths) > 5)
        raise UserError(
            f"{names}: feelscope did not write {them}, or cannot tell since a change, and so will "
            f"not replace {them}. Delete {them} or move {them} away, or choose another --out."
        )


def _list_path(folder: Path, kind: str) -> Path:
    return folder / f".feelscope-{kind}.json"


def _list(folder: Path, kind: str, files: dict[str, list[str]]) -> None:
    write_json(_list_path(folder, kind), {"format": 1, "files": dict(sorted(files.items()))})


def _listed(folder: Path, kind: str) -> dict[str, list[str]]:
    with suppress(OSError, UserError, KeyError, TypeError, AttributeError):
        files = read_json(_list_path(folder, kind))["files"]
        return {name: x for name, x in files.items() if not {"..", "/"} & {*Path(name).parts}}
    return {}


def _unlisted(folder: Path, kind: str) -> dict[str, list[str]]:
    """Our files that no list names. Anyone can use matplotlib, so a picture needs our table too."""
    own = [name for name, mark in DRAWN.get(kind, {}).items() if _bears(folder / name, mark)]
    with suppress(OSError, UserError, TypeError):
        stems = read_json(folder / "figures/.drawn.json") if kind == "report" else []
        own += [f"figures/{Path(x).name}.{end}" for x in stems for end in ("png", "svg", "csv")]
        own += ["figures/.drawn.json"] * (kind == "report")
    found = {name: [digest] for name in own if (digest := _hash(folder / name))}
    return found if found.keys() - PICTURES else {}


def _bears(path: Path, mark: bytes) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        return bool(re.search(mark, contents))


def _hash(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
