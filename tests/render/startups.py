"""Reports of made-up startups, at any size, with the real diagnosis."""

import random

from initwatch._diagnosis.verdict import diagnose, state_of
from initwatch._model.evidence import Frame, Snapshot, Span, Thread
from initwatch._model.report import Report

C10D = "/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"


def startup(size, odd, *, stalled, phase="jit", path="/app/engine.py"):
    """Rank `odd` loads three times as long as the rest, or never leaves `phase`."""
    rng, now, snapshots = random.Random(size), 900.0, []
    outer = (Frame(path, 140, "<module>"), Frame(path, 97, "start"))
    for rank in range(size):
        armed, imported = rng.uniform(4, 9), rng.uniform(35, 45)
        loaded = imported + rng.uniform(120, 150) * (3 if rank == odd and not stalled else 1)
        warm = loaded + rng.uniform(50, 60)
        seen = Snapshot(rank, f"node{rank // 8}", 4000 + rank, period=300.0, armed_sec=armed)
        spans = [Span("import", 0.0, imported), Span("load_weights", imported, loaded)]
        if stalled and rank == odd:
            spans += [Span("warmup", loaded), Span(phase, loaded + 12)]
            frames = (*outer, Frame(path, 52, "compile_kernels", "time.sleep(1)"))
        else:
            spans += [Span("warmup", loaded, warm), Span(phase, loaded + 12, warm - 5)]
            spans.append(Span("barrier", warm, None if stalled else 560 - armed))
            frames = (*outer, Frame(path, 88, "sync"), Frame(C10D, 4888, "barrier"))
        seen.spans, seen.phase = tuple(spans), tuple(span.name for span in spans if span.end is None)
        if stalled:
            seen.elapsed_sec, seen.threads = now - armed, (Thread("MainThread", frames, lead=True),)
            seen.quiet_sec = seen.looked_sec = seen.elapsed_sec - spans[-1].start
        else:
            seen.stage, seen.elapsed_sec, seen.ready_sec = "ready", 561 - armed, 561 - armed
        snapshots.append(seen)
    findings = diagnose(snapshots, size) if stalled else []
    return Report(
        state_of(findings) if stalled else "ready", now if stalled else 561.0, size, findings, snapshots
    )
