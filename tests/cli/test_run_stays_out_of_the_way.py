"""What a command sees, and what its caller sees, is the same with and without `initwatch run`."""

import os
import pty
import re
import signal
import socket
import subprocess
import venv

import psutil
import pytest

from tests.integrations.watched import PYTHON, report, run, verdict
from tests.jobs import clean_environ, running, until

RANK = {"RANK": 0, "WORLD_SIZE": 1}
# Prints each signal. The last one has the highest number, so it is taken after all that came before it.
COUNTER = """
import os, signal
wanted = {signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGRTMIN}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("up", os.getpid(), os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp())
while (number := signal.sigwait(wanted)) != signal.SIGRTMIN:
    print("got", number.name)
"""


def both_ways(tmp_path, *command, env=None, shell="", **options):
    environ = {**clean_environ(), **{name: str(value) for name, value in (env or {}).items()}}
    for prefix in ([], ["initwatch", "run", "--"]):
        argv = ["bash", "-c", f'{shell}\nexec "$@"', "bash", *prefix, *map(str, command)]
        done = subprocess.run(argv, env=environ, cwd=tmp_path, capture_output=True, timeout=60, **options)
        yield done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("ending", ["exit 0", "exit 7", "kill -TERM $$", "kill -KILL $$"])
def test_input_output_and_exit_status_are_the_commands(tmp_path, ending):
    script = f'cat; printf "%s|" "$@" >&2; {ending}'
    plain, watched = both_ways(
        tmp_path, "sh", "-c", script, "sh", "--", "--help", "a b", "", input=b"\xff\0in"
    )
    assert watched == plain
    assert plain[1:] == (b"\xff\0in", b"--|--help|a b||")


def test_limits_signal_settings_and_descriptors_are_the_callers(tmp_path):
    shell = "ulimit -Sn 300; trap '' HUP; exec 7</dev/null <&-"
    script = "ulimit -Sn; env --list-signal-handling true; ls /proc/$$/fd; echo $LC_CTYPE"
    plain, watched = both_ways(tmp_path, "sh", "-c", script, shell=shell, env={"LANG": "C", "LC_ALL": ""})
    assert watched == plain
    assert plain[1].startswith(b"300\n")
    assert b"HUP" in plain[2]


def test_a_rank_sees_the_same_path_warnings_and_import_errors(tmp_path):
    (tmp_path / "old.py").write_text("import warnings; warnings.warn('old', stacklevel=2)")
    (tmp_path / "broken.py").write_text("import no_such_module")
    source = "import sys, traceback, old\nprint(sys.path)\ntry: import broken\nexcept Exception: traceback.print_exc()"
    plain, watched = both_ways(tmp_path, PYTHON, "-c", source, env={**RANK, "PYTHONPATH": "a::b"})
    assert watched == plain
    assert b"<string>:1: UserWarning" in plain[2]


@pytest.mark.parametrize("body", ["print('mine')", "print('mine'); import no_such_module"])
def test_an_existing_sitecustomize_still_runs(tmp_path, body):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nif '-c' == sys.orig_argv[1]: {body}")
    source = "import sys; print(getattr(sys.modules.get('sitecustomize'), '__file__', None))"
    plain, watched = both_ways(tmp_path, PYTHON, "-c", source, env={**RANK, "PYTHONPATH": tmp_path})
    assert watched == plain
    assert plain[1].startswith(b"mine\n")


def test_an_interpreter_without_initwatch_runs_on_after_one_line(jobs):
    venv.create(jobs.folder / "bare", symlinks=True)
    source = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'print(42)']); sys.exit(3)"
    output = run(jobs, jobs.folder / "bare/bin/python", "-c", source, env=RANK, period=600).finish(3)
    # If the rank lived long enough to be seen from outside, its failure is reported too.
    answer, notice = sorted(filter(None, re.split(r"\ninitwatch: .*FAILED", output)[0].splitlines()))
    assert "bare/bin/python can be watched only from outside, because initwatch is not installed" in notice
    assert answer == "42"


def test_a_script_with_no_interpreter_line_runs_as_in_a_shell(jobs):
    script = jobs.script("echo $1")
    assert "Permission denied" in run(jobs, script).finish(126)
    script.chmod(0o700)
    assert run(jobs, script, "hello", period=600).finish() == "hello\n"
    assert run(jobs, "no-such-program").finish(127) == "initwatch run: no-such-program: command not found\n"


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(jobs, send):
    job = run(jobs, PYTHON, "-c", COUNTER, start_new_session=True)
    job.expect("^up")
    names = ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"]
    for name in names:
        send(job.pid, signal.Signals[name])
        job.expect(f"got {name}")
    os.kill(job.pid, signal.SIGRTMIN)
    assert re.findall(r"got (\w+)", job.finish()) == names
    until(lambda: not jobs.survivors(), "all to end")


def test_the_command_has_the_terminal_and_gets_one_ctrl_c(jobs):
    keyboard, terminal = pty.openpty()
    job = run(jobs, PYTHON, "-c", COUNTER, prefix=["setsid", "--ctty"], stdin=terminal)
    os.close(terminal)
    job.expect(r"^up \d+ True")
    os.write(keyboard, b"\x03")
    job.expect("got SIGINT")
    os.close(keyboard)  # A hang-up goes to the session's leader alone.
    job.expect("got SIGHUP")
    os.kill(job.pid, signal.SIGRTMIN)
    assert re.findall(r"got (\w+)", job.finish()) == ["SIGINT", "SIGHUP"]


def test_job_control_stops_and_resumes_both(jobs):
    job = run(jobs, PYTHON, "-c", COUNTER, preexec_fn=os.setpgrp)
    both = [psutil.Process(job.pid), psutil.Process(int(job.expect(r"^up (\d+)")[1]))]
    for send in (os.killpg, os.kill):
        send(job.pid, signal.SIGTSTP)
        until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in both), "both to stop")
        send(job.pid, signal.SIGCONT)
        until(lambda: all(each.status() != psutil.STATUS_STOPPED for each in both), "both to resume")
    os.kill(job.pid, signal.SIGRTMIN)
    job.finish()


def test_a_stopped_command_is_reported_and_the_verdict_outlives_the_job(jobs):
    source = "import os, signal; print(os.getpid()); os.kill(os.getpid(), signal.SIGSTOP); input()"
    job = run(jobs, PYTHON, "-c", source, period=0.5, env={"RANK": 0, "WORLD_SIZE": 2})
    job.expect("never been heard|never_started|STALLED")
    until(lambda: "stopped" in [each["cause"] for each in report(jobs)["findings"]], "the stop to be seen")
    job.popen.terminate()
    job.popen.send_signal(signal.SIGCONT)
    assert "FAILED" not in job.finish(-signal.SIGTERM)
    assert report(jobs)["state"] == "stalled"


def test_the_job_outlives_a_killed_initwatch(jobs):
    job = run(jobs, PYTHON, "-c", "import os; print(os.getpid()); input(); print('still here')", env=RANK)
    rank = psutil.Process(int(job.expect(r"^\d+")[0]))
    job.popen.kill()
    job.popen.wait()
    assert running(rank)
    job.tell()
    assert job.finish(None).endswith("still here\n")


def test_when_disabled_it_only_runs_the_command(jobs):
    job = run(
        jobs,
        "sh",
        "-c",
        "echo [$INITWATCH_MONITOR$PYTHONPATH]",
        env={"INITWATCH_DISABLE": 1, "PYTHONPATH": ""},
    )
    assert job.finish() == "[]\n"


def test_a_given_world_size_names_ranks_that_never_came(jobs):
    job = run(jobs, "cat", period=0.3, options=["--world-size", 2])
    verdict(jobs, "never_started", [0, 1])
    job.expect("STALLED: ranks 0-1")


@pytest.mark.parametrize(
    ("options", "env", "named"),
    [
        (["--stall-warn-sec", "nan"], {}, "--stall-warn-sec='nan'"),
        (["--world-size", "0"], {}, "--world-size=0"),
        (["--ready-url", "ftp://user:secret@host/"], {}, "--ready-url='ftp://host/'"),
        (["--listen", "nowhere"], {}, "--listen='nowhere'"),
        (["--world-size", "two"], {}, "--world-size=two"),
        (["--connect", "BUSY"], {}, "INITWATCH_TOKEN"),
        (["--report-dir", "/dev/null/x"], {}, "name a folder"),
        ([], {"INITWATCH_WITNESS": "maybe"}, "INITWATCH_WITNESS"),
    ],
)
def test_bad_input_is_refused_in_one_line_before_the_command_starts(jobs, options, env, named):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = [word.replace("BUSY", f"127.0.0.1:{taken.getsockname()[1]}") for word in options]
        (line,) = run(jobs, "echo", "ran", options=options, env=env).finish(2).splitlines()
    assert named in line
    assert run(jobs, "echo", "ran", options=options, env={**env, "INITWATCH_DISABLE": 1}).finish() == "ran\n"


@pytest.mark.parametrize(
    ("options", "shell", "named"),
    [
        (["--listen", "BUSY"], ":", "Address already in use"),
        (["--world-size", 5000], "ulimit -n 256", "file descriptors"),
        ([], "echo 'raise ImportError(\"broken\")' > msgspec.py; export PYTHONPATH=$PWD", "broken"),
    ],
)
def test_a_command_that_cannot_be_watched_runs_after_one_line(jobs, options, shell, named):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = [str(word).replace("BUSY", f"127.0.0.1:{taken.getsockname()[1]}") for word in options]
        prefix = ["bash", "-c", f'{shell}; exec "$@"', "bash"]
        job = run(jobs, "sh", "-c", "echo ran; exit 7", options=options, prefix=prefix)
        notice, ran = job.finish(7).splitlines()
    assert "runs unwatched" in notice and named in notice and ran == "ran"


def test_status_says_so_when_no_rank_is_found(jobs):
    first = run(jobs, "initwatch", "status", "report", period=600).finish().splitlines()[0]
    assert "No rank has started yet" in first


def test_no_command_is_refused(jobs):
    assert "name the command" in run(jobs).finish(2)


@pytest.mark.parametrize(
    ("python", "env", "notice"),
    [
        ("bare/bin/python", {}, "can be watched only from outside"),
        (PYTHON, {**RANK, "INITWATCH_WITNESS": "wrong"}, "may run unwatched"),
    ],
)
def test_a_notice_comes_from_run_and_never_lands_in_a_childs_captured_output(jobs, python, env, notice):
    venv.create(jobs.folder / "bare", symlinks=True)
    variables = " ".join(f"{name}={value}" for name, value in env.items())
    output = run(
        jobs, "sh", "-c", f'echo "[$({variables} {python} -c "print(42)" 2>&1)]"', period=600
    ).finish()
    assert "[42]\n" in output and output.count(notice) == 1
