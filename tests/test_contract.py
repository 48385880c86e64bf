"""What is public stays as it is."""

import inspect
import json
import os
import sys

import initwatch


def shape(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def test_public_names_and_signatures():
    assert {name: shape(getattr(initwatch, name)) for name in initwatch.__all__} == {
        "HangDetector": "(timeout=None, on_detected=None, *, logger=None)",
        "Monitor": "(world_size, *, stall_warn_sec=None, listen=None, report_dir=None, error_check=None, "
        "ready_check=None, logger=None, keep_watching=False)",
        "StartupFailed": "(report)",
        "add_status_provider": "(fn)",
        "arm": "(rank=None, *, world_size=None, stall_warn_sec=None, monitor=None, witness=None, logger=None)",
        "build_once": "(path, build)",
        "checkpoint": "()",
        "disarm": "()",
        "fail": "(exception)",
        "file_lock": "(path, *, timeout=None, fallback='claim')",
        "pause": "()",
        "phase": "(name, *, stall_warn_sec=None)",
        "publish": "(path, data)",
        "ray_setup_hook": "()",
        "read_published": "(path)",
    }
    assert [name for name in dir(initwatch) if name[0].isalpha()] == sorted(initwatch.__all__)


def test_the_report_has_the_documented_keys(log):
    with initwatch.Monitor(1, stall_warn_sec=0.05, logger=log) as monitor:
        log.expect("STALLED")
        report = json.loads(json.dumps(monitor.poll().to_dict()))
    assert report.keys() == {"format", "state", "stage", "elapsed_sec", "world_size", "findings", "ranks"}
    assert report["findings"][0].keys() == {
        "cause",
        "culprits",
        "waiting",
        "summary",
        "evidence",
        "next_step",
    }
    assert (report["format"], report["state"], report["world_size"]) == (1, "stalled", 1)
    assert report["ranks"] == [
        {"rank": 0, "host": None, "pid": None, "liveness": "unseen", "phase": [], "ready": False}
    ]


def test_a_rank_loads_only_the_standard_library(jobs):
    job = jobs.python("""
        import sys
        before = set(sys.modules)
        import initwatch
        with initwatch.arm(0), initwatch.phase("load"):
            loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(sorted(loaded - sys.stdlib_module_names))
    """)
    assert job.finish() == "['initwatch']\n"


def test_a_rank_does_not_load_typing(jobs):
    """It would take several milliseconds. -S keeps a .pth file from loading it first."""
    source = "import initwatch, sys\nwith initwatch.arm(0): print('typing' in sys.modules)"
    environ = {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert jobs.start(sys.executable, "-S", "-c", source, env=environ).finish() == "False\n"
