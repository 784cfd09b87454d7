"""What a crash or a bad copy does to a file's bytes, and what a user then does."""

import random
import re
import shutil

import feelscope
from support.grids import thinned


def zeroed(data, draw):
    start = draw.randrange(max(1, len(data) - 64))
    return data[:start] + bytes(len(data[start : start + 4096])) + data[start + 4096 :]


DAMAGES = {
    "emptied": lambda data, _: b"",
    "truncated": lambda data, draw: data[: draw.randrange(len(data) - 2)],
    "zeroed": zeroed,
}


def cases(patterns, every):
    return thinned([(pattern, damage) for pattern in patterns for damage in DAMAGES], every)


def spoil(out, pattern, damage):
    path = min(out.glob(pattern))
    path.write_bytes(DAMAGES[damage](path.read_bytes(), random.Random(f"{damage} {pattern}")))
    return path


def follow_advice(command, path, out):
    """Do what each refusal says, short of restoring the file, until the command gets through."""
    options, heard = {}, []
    for _ in range(4):
        try:
            return command(**options)
        except feelscope.UserError as error:
            heard.append(said := str(error))
        assert any(str(x) in said for x in (path, *path.parents) if x.is_relative_to(out)), heard
        if line := re.search(r"line (\d+).*[Rr]emove (it|the line)", said):
            lines = path.read_bytes().splitlines(keepends=True)
            del lines[int(line[1]) - 1]
            path.write_bytes(b"".join(lines))
        elif "delete its folder" in said:
            shutil.rmtree(path.parent)
        elif "Delete it" in said or "move it away" in said:
            path.unlink()
        else:
            assert "--overwrite" in said and not options, heard
            options = {"overwrite": True}
    raise AssertionError(heard)
