"""The metrics and the alerts, judged by promtool."""

import re
import subprocess

import pytest
import yaml

from tests import generated
from tests.launching import ROOT, SCRIPTS, fetch, free_port, metric, started, wait_for

ALERTS = ROOT / "k8s/prometheus/alerts.yml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
JOB = 'namespace="team",training_job="digits"'
HEALTHY = {
    "rerail_controller_leader": "1x200",
    f"rerail_job_step{{{JOB}}}": "0+100x200",
    f'rerail_job_phase{{{JOB},phase="Running"}}': "1x200",
    f"rerail_job_checkpoint_age_seconds{{{JOB}}}": "5x200",
    f"rerail_checkpoint_failing{{{JOB}}}": "0x200",
    f"rerail_loss{{{JOB}}}": "1x200",
}
CASES = {
    "a preemption every few minutes": (
        None,
        {f'rerail_job_restart_causes_total{{{JOB},cause="PodDeleted"}}': "0+1x200"},
    ),
    "one crash": (None, {f'rerail_job_restart_causes_total{{{JOB},cause="Killed"}}': "0x30 1x170"}),
    "a suspended job": (
        None,
        {f"rerail_job_step{{{JOB}}}": "7x200", f'rerail_job_phase{{{JOB},phase="Running"}}': "0x200"},
    ),
    "a stuck job": ("RerailNoProgress", {f"rerail_job_step{{{JOB}}}": "7x200"}),
    "an old checkpoint": ("RerailStaleCheckpoint", {f"rerail_job_checkpoint_age_seconds{{{JOB}}}": "7200+60x200"}),
    "failing writes": ("RerailStaleCheckpoint", {f"rerail_checkpoint_failing{{{JOB}}}": "1x200"}),
    "a failed job": ("RerailJobFailed", {f'rerail_job_phase{{{JOB},phase="Failed"}}': "1x200"}),
    "many crashes": ("RerailCrashLoop", {f'rerail_job_restart_causes_total{{{JOB},cause="OutOfMemory"}}': "0+1x200"}),
    "NaN": ("RerailLossNotFinite", {f"rerail_loss{{{JOB}}}": " ".join(["NaN"] * 60)}),
    "a slow rank": ("RerailSlowRank", {f'rerail_job_slow_rank{{{JOB},rank="1"}}': "1x200"}),
    "no leader": ("RerailNoController", {"rerail_controller_leader": "0x200"}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_alert_fires_when_it_should_and_alone(program, tmp_path, case):
    alert, changes = CASES[case]
    firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()],
        "promql_expr_test": [
            {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "45m", "exp_samples": firing}
        ],
    }
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    subprocess.run([program("promtool"), "test", "rules", tmp_path / "test.yml"], check=True)


def test_every_alert_is_tested():
    assert {alert for alert, _ in CASES.values() if alert} == RULES.keys()


def test_a_live_runs_metrics_are_the_documented_ones_and_follow_the_conventions(program, tmp_path):
    port = free_port()
    with started("run", "--understudy", "--metrics-port", port, SCRIPTS / "paced.py", cwd=tmp_path):
        wait_for(lambda: metric(port, "rerail_checkpoint_step"), "a checkpoint")
        page = fetch(f"http://127.0.0.1:{port}/metrics")
    subprocess.run([program("promtool"), "check", "metrics"], input=page, text=True, check=True)
    served = {series for series in re.findall(r"# TYPE (rerail_\w+)", page) if not series.endswith("_created")}
    assert served == set(re.findall(r"^\| `(rerail_\w+)`", "".join(generated.metric_tables().values()), re.MULTILINE))
    assert set(re.findall(r"rerail_\w+", ALERTS.read_text())) <= served
