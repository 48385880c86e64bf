"""Whatever a log holds, it gives a well-formed report or a refusal. FUZZ_ROUNDS makes the run longer."""

import json
import random

import pytest

from initwatch._cli.main import main
from initwatch._model.report import CAUSES
from initwatch._output import text
from tests.jobs import FUZZ_ROUNDS
from tests.logs import logs, test_pastes, test_progress, test_timeouts
from tests.logs.test_conclusions import CASES
from tests.logs.test_records import death, record, waiting
from tests.render.startups import startup

PIECES = [
    *(
        b"\n",
        b"\r",
        b"\0",
        b"\xff",
        b"\x1b[",
        b"\x1b]0;x\x07",
        b"\xe2\x80\xa8",
        b"\xd9\xa3",
        b"\xc2\xb2",
        b'"',
        b"(",
        b")",
    ),
    *(
        b"{",
        b"-1",
        b"9" * 5000,
        b"4000",
        b"[rank7]:",
        b"[1] ",
        b"0-99",
        b"<script>",
        b"; ",
        b" > ",
        b", pid ",
    ),
    *(
        b"Traceback (most recent call last):",
        b"  also     x",
        b"  culprit  rank 9",
        b'{"log": "\\ud800 File "}',
    ),
]


def sample(rng):
    stacks = dict(enumerate(rng.choice(list(CASES.values()))[0]))
    return rng.choice(
        [
            logs.interleaved(rng.choice(logs.FORMATS), rng.choice(logs.PREFIXES), stacks, rng.random()),
            logs.in_turn(rng.choice(logs.FORMATS), stacks),
            waiting(rng.randrange(4), rng.choice([(), logs.MAIN])) + record(rng.randrange(4), stacks[0]),
            record(rng.randrange(4), stacks[0], "STALLED: it waits for the lock x, held by pid 501"),
            rng.choice([*test_timeouts.CASES.values()])[0],
            rng.choice([*test_timeouts.CASES.values()])[0],
            rng.choice([*test_progress.CASES.values()])[0],
            f"ranks 0-2 and the others:\n```\n{test_pastes.gdb(*test_pastes.IN_NCCL, thread=1)}```\nTP3:\n",
            '[{"pid": 7, "thread_id": 7, "thread_name": null, "name": "f", "filename": "a.py", "line": 3}]\n',
            '{"rank": 1, "extra": {"pid": 9}, "message": "Stack (most recent call first):"}\n',
            death(rng.randrange(4), "SIGKILL"),
            text.render(startup(4, 1, stalled=rng.random() < 0.7)) + "\n",
        ]
    ).encode()


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 5, 40])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = rng.choice([b"", rng.choice(PIECES), rng.randbytes(2), data[other : other + 200]])
        data[at : at + rng.choice([0, 1, 8, 200])] = new
    return bytes(data)


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_log_gives_a_sound_report_or_a_refusal(seed, tmp_path, capsys):
    rng, log, page, reports = random.Random(seed), tmp_path / "job.log", tmp_path / "page.html", 0
    for _ in range(FUZZ_ROUNDS):
        log.write_bytes(mutated(rng, b"".join(sample(rng) for _ in range(rng.randint(1, 3)))))
        status = main(["explain", str(log), "--html", str(page), "--trace", str(tmp_path / "trace.json")])
        shown = capsys.readouterr()
        assert (shown.out + shown.err).replace("\n", "").isprintable()
        if status:
            assert status == 2 and "no stack dump" in shown.err
            continue
        assert "<script" not in page.read_text(encoding="utf-8")
        assert main(["explain", str(log), "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert [each["rank"] for each in report["ranks"]] == list(range(report["world_size"]))
        for each in report["findings"]:
            assert each["cause"] in CAUSES and all(rank < report["world_size"] for rank in each["culprits"])
        reports += 1
    assert reports > FUZZ_ROUNDS / 2


def test_a_line_with_fewer_words_than_the_frames_prefix_does_not_hang_the_reader(tmp_path, capsys):
    prefix = "one two three four five six seven eight nine ten eleven twelve"
    frames = [f'{prefix}   File "train.py", line {number} in load' for number in (7, 9)]
    lines = [f"{prefix} Thread 0x00007f01 (most recent call first):", *frames, "\t".join(["x" * 200] * 2)]
    (log := tmp_path / "job.log").write_text("\n".join([*lines, ""]))
    assert main(["explain", str(log)]) == 0
    assert "train.py" in capsys.readouterr().out
