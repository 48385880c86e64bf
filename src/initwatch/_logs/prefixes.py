"""The table of line prefixes: who wrote a line, and what is left of it without them."""

from __future__ import annotations

import functools
import re

# What a prefix tells, as (kind, value), from the outermost inwards. The kinds:
#   rank: the rank itself            task: a launcher's number, the rank unless another launcher runs inside
#   local: the rank on its host      place: a host, pod or container      job: one launch among several
#   pid, logged pid                  grid: "DP0 TP3", coordinates in a parallel layout
#   named: "rank=3" in a title       file: the log's name
Origin = tuple[tuple[str, str], ...]

_N = r"\d{1,9}"
_CLOCK = r"\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_TIME = rf"(?:\d{{2,4}}[-/]\d\d(?:[-/]\d{{2,4}})?[-T _]|[A-Z][a-z]{{2}} +\d\d? )?{_CLOCK}"
_LEVEL = r"DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL"
_NOT_A_HOST = rf"(?i:{_LEVEL}|initwatch|note|std(?:err|out))|[\w.]*(?:Error|Exception|Warning|Interrupt)"

# A group's name is its kind; a digit only keeps the names apart. "title" is searched for more.
_PREFIXES = (
    r" {0,3}>(?!>> )(?: |(?=\S)|$)",  # Quoting
    rf" *\[(?:rank ?|RANK )(?P<rank1>{_N})(?:/\d+)?\]:?",  # torch, TensorRT-LLM
    rf" *\[(?:[^\s\[\]@]{{1,200}}@)?(?P<job>{_N}),(?P<task1>{_N})\](?:\[[^\]]{{1,200}}\])?<std\w+>:",  # Open MPI
    rf" *\[(?P<task2>{_N})\](?: |$)",  # MPICH
    rf" *\[[A-Za-z_]{{1,40}}(?P<local>{_N})\]:",  # torchrun: the role, "default", and the local rank
    rf" *\[{_TIME}(?P<title1> [^\]]{{0,80}})?\]",  # SGLang, TensorRT-LLM
    rf" *{_TIME}(?= |$)",  # kubectl, vLLM
    rf" *(?P<task3>{_N}):(?: |$|(?=\[))",  # srun
    rf" *\((?P<title2>[^()]{{0,200}}?) ?pid=(?P<pid>{_N})(?:, ip=(?P<place1>[^()\s]{{1,60}}))?\)",  # Ray, vLLM
    r" *\[pod/(?P<place2>[^\]\s]{1,300})\]",  # kubectl
    rf" *(?:{_LEVEL}):?(?= |$)| *\[(?:TRT-LLM|TensorRT-LLM|[A-Z]|{_LEVEL}|[\w./]{{1,200}}\.py:\d+)\]",
    rf" ?(?!(?:{_NOT_A_HOST}) *\|)(?P<place3>[A-Za-z\d][\w.-]{{0,200}}) +\|(?= |$)",  # compose
    rf" ?(?!(?:{_NOT_A_HOST}):)(?P<place4>[A-Za-z][\w.-]{{0,200}}|\d+(?:\.\d+){{3}}):(?= |$)",  # pdsh
)
_PREFIX = re.compile("|".join(_PREFIXES))
_MOST_PREFIXES = 16
_COLOUR = re.compile(
    r"(?:\x1b|\^\[|\\x1b|\\033|#033|\u241b|\ufffd)\[[\d;?]{0,30}[A-Za-z]|\x1b\(B|[\0\ufeff\u200b]"
)
_TYPESET = str.maketrans({"\xa0": " ", "\u202f": " ", "\u201c": '"', "\u201d": '"', "\t": "    "})
_RANK = re.compile(
    rf"(?i)(?<![a-z])(?P<other>(?:local|node|[tpde]p)[-_ ]?)?rank[-_ =:.]{{0,2}}(?P<n>{_N})(?!\d)"
)
_AXIS = re.compile(rf"(?<![A-Za-z])(?:DP|PP|TP)_?{_N}")
_PID = re.compile(rf"\bpid[= :]({_N})|\w\[({_N})\]:")


def plain(line: str) -> str:
    """Without colours, and without what an editor or a web page puts into a paste."""
    if not line.isascii() or not line.isprintable():
        return _COLOUR.sub("", line).translate(_TYPESET)
    return _COLOUR.sub("", line) if "^[" in line or "033[" in line or "1b[" in line else line


@functools.lru_cache(maxsize=1 << 12)
def named_in(title: str) -> Origin:
    """The rank that a process title, a file's name or a logger's own prefix holds."""
    found: list[tuple[str, str]] = []
    if axes := _AXIS.findall(title):
        found.append(("grid", " ".join(sorted(axis.replace("_", "") for axis in axes[:3]))))
    for match in _RANK.finditer(title):
        if not match["other"] or match["other"].lower().startswith("local"):
            # vLLM counts `rank=` anew in each engine, so this says less than torch's prefix does.
            found.append(("local" if match["other"] else "named", str(int(match["n"]))))
    return tuple(found[:3])


def in_unknown_prefix(text: str) -> Origin:
    text = text[-200:]
    pid = _PID.search(text)
    return ((("logged pid", pid[1] or pid[2]),) if pid else ()) + named_in(text)


def peel(line: str) -> tuple[Origin, str]:
    origin: Origin = ()
    at = 0
    for _ in range(_MOST_PREFIXES):
        match = _PREFIX.match(line, at)
        if match is None:
            break
        at = match.end()
        if match.lastgroup is not None:
            origin += _told(match[0]) if match.lastgroup != "title1" else named_in(match["title1"])
    return origin, line[at:]


@functools.lru_cache(maxsize=1 << 14)
def _told(prefix: str) -> Origin:
    match = _PREFIX.match(prefix) or _PREFIX.match(prefix + " ")
    found: Origin = ()
    for name, value in match.groupdict().items() if match else ():
        if value is not None:
            kind = name.rstrip("1234")
            found += named_in(value) if kind == "title" else ((kind, value),)
    return found
