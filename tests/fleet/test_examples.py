"""The examples for a fleet, with the real Prometheus and Slurm."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.fleet.served import STICKS, get, metrics_port
from tests.integrations import slurm
from tests.integrations.watched import PYTHON, free_port, run
from tests.jobs import ROOT, until
from tests.namespaces import two_hosts

EXAMPLES = ROOT / "examples"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")


def test_the_manifests_probe_spares_a_slow_start_and_fails_on_a_stall(jobs):
    (container,) = yaml.safe_load((EXAMPLES / "kubernetes.yaml").read_text())["spec"]["template"]["spec"][
        "containers"
    ]
    probe = container["livenessProbe"]["httpGet"]
    listed = next(each["containerPort"] for each in container["ports"] if each["name"] == probe["port"])
    assert f"--metrics=0.0.0.0:{listed}" in container["command"] and "startupProbe" not in container
    here = ["--metrics=127.0.0.1:0", "--stall-warn-sec=1", "--termination-log=last", "--report-dir=report"]
    source = """
        import initwatch, select, sys, time
        initwatch.arm(0, world_size=1)
        while not select.select([sys.stdin], [], [], 0.05)[0]:
            initwatch.checkpoint()
        time.sleep(600)
    """
    here += [f"--ready-url=tcp://127.0.0.1:{free_port()}"]
    job = jobs.start(*container["command"][:-1], *here, "--", PYTHON, jobs.script(source))
    port = metrics_port(job)
    job.expect("PROGRESSING: rank 0 (.|\n)*PROGRESSING")
    assert get(port, probe["path"])[0] == 200
    job.tell()
    until(lambda: get(port, probe["path"])[0] == 503)


@pytest.mark.system
@needs_prometheus
def test_promtool_accepts_the_rules_and_they_fire_when_they_should():
    for command in (
        ["check", "rules", EXAMPLES / "alerts.yml"],
        ["test", "rules", ROOT / "tests/fleet/alerts_test.yml"],
    ):
        done = subprocess.run(["promtool", *command], capture_output=True, text=True)
        assert done.returncode == 0 and "SUCCESS" in done.stdout, done.stdout + done.stderr


@pytest.mark.system
@needs_prometheus
def test_a_real_prometheus_scrapes_a_stall_and_raises_its_alert(jobs):
    job = run(jobs, PYTHON, jobs.script(STICKS), options=["--metrics", "127.0.0.1:0"])
    port, web = metrics_port(job), free_port()
    configuration = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(EXAMPLES / "alerts.yml")],
        "scrape_configs": [{"job_name": "job", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}],
    }
    (jobs.folder / "prometheus.yml").write_text(json.dumps(configuration))
    options = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{web}",
    ]
    jobs.start("prometheus", *options).expect("Server is ready")
    job.tell()
    (alert,) = until(lambda: json.loads(get(web, "/api/v1/alerts")[1])["data"]["alerts"])
    assert (alert["labels"]["alertname"], alert["labels"]["cause"]) == ("JobStalled", "straggler")
    linted = subprocess.run(
        ["promtool", "check", "metrics"], input=get(port, "/metrics")[1].encode(), capture_output=True
    )
    assert linted.returncode == 0, linted.stderr


@pytest.mark.system
def test_the_slurm_script_requeues_a_stalled_job(jobs):
    with two_hosts() as hosts:
        env = {**slurm.start(jobs, hosts.a), "INITWATCH_STALL_WARN_SEC": 2}

        def say(*command):
            return jobs.start(*hosts.a.prefix, *command, env=env).finish()

        task = jobs.script("import time\ntime.sleep(600)")
        number = say("sbatch", "--parsable", "-n", 1, EXAMPLES / "slurm_requeue.sh", PYTHON, task).strip()
        until(lambda: "Restarts=1" in say("scontrol", "show", "job", number))
        until(lambda: "PENDING" in say("squeue", "-h", "-o", "%T"))
        assert json.loads((jobs.folder / f"stall-{number}-0.json").read_text())["findings"][0][
            "culprits"
        ] == [0]
        jobs.reap()
