"""Where recordings lie, and what one holds. Each is JSON, compressed with xz: `xzcat` shows it.

A recording of the corpus, in corpus/, has these keys. Its times are seconds on one clock, and `plain` has the form
of its values.

    job       the number of ranks, the one that was made the culprit, and what the row has shared with the ranks
    period    the monitor's
    began     when the monitor began, and `ended`, when it was closed
    looks     each look at a process: its order, and its readings as [probe, arguments, time, index into `answers`]
    answers   each distinct value or error
    sent      each snapshot: the look that it rests on, and the fields that the witness has added to that look
    sources   by path, the name in sources/ of each file of the job's own. For a library, only the readings are kept

It holds no verdict. The right one follows from the row and the culprit.
"""

import json
import lzma
from pathlib import Path

HERE = Path(__file__).parent
CORPUS, GPU, SOURCES = HERE / "corpus", HERE / "gpu", HERE / "sources"
_SUFFIX = ".json.xz"


def names(folder):
    return sorted(path.name.removesuffix(_SUFFIX) for path in folder.glob(f"*{_SUFFIX}"))


def text_of(folder, name):
    return lzma.decompress((folder / f"{name}{_SUFFIX}").read_bytes()).decode()


def load(folder, name):
    return json.loads(text_of(folder, name))


def save(folder, name, value):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}{_SUFFIX}").write_bytes(lzma.compress(json.dumps(value).encode()))


def remove(folder, name):
    (folder / f"{name}{_SUFFIX}").unlink()
