"""Metrics, the alerts and the dashboard, with promtool and a real Prometheus."""

import json
import re
import subprocess
import urllib.parse
import urllib.request

import numpy as np
import pytest

from deploy.manifests import CHART
from gpu.reference_state import MODEL, Tensor
from gpu.trainer_groups import closing_factory, host_process
from harness import DEADLINE_SECONDS, LIBRARY, require, run, wait_until

JOB = 'a "job"/\\\n\x1b[2J'
TENSOR = 'a "tensor"/\\\n\x1b[2J'
ODD_MODEL = (Tensor(TENSOR, (70000,)), *MODEL)
ALERTS = CHART / "files" / "alerts.yaml"


def get(address, path):
    with urllib.request.urlopen(f"http://{address}{path}", timeout=DEADLINE_SECONDS) as answer:
        return answer.read().decode()


@pytest.fixture(scope="module")
def shards(lasting_cluster, tmp_path_factory):
    """Two shards, on which two trainers keep training a job that has been saved."""
    storage = tmp_path_factory.mktemp("checkpoints")
    flags = ["--metrics-listen=127.0.0.1:0", "--log-json", f"--checkpoint-storage={storage}"]
    started = lasting_cluster(2, flags=flags)
    with host_process(LIBRARY) as make, closing_factory(make) as new_trainers:
        trainers = new_trainers(started, ODD_MODEL, trainers=2, job=JOB)
        trainers.train(1)
        trainers.save()
        trainers.start()
        yield started
        trainers.stop()


@pytest.fixture(scope="module")
def query(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    targets = [server.announced("metrics") for server in shards.processes]
    config = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "shards", "static_configs": [{"targets": targets}]}],
    }
    (folder / "config").write_text(json.dumps(config))
    flags = ["--config.file=config", "--web.listen-address=127.0.0.1:0"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen([require("prometheus"), *flags], cwd=folder, stderr=log) as server,
    ):
        try:
            wait_until(lambda: "ready to receive" in (folder / "log").read_text())
            sockets = run(require("ss"), "--listening", "--tcp", "--numeric", "--processes").stdout
            address = re.search(rf"(127\.0\.0\.1:\d+) .*pid={server.pid},", sockets)[1]

            def ask(expression):
                path = "/api/v1/query?" + urllib.parse.urlencode({"query": expression})
                return json.loads(get(address, path))["data"]["result"]

            yield ask
        finally:
            server.kill()


@pytest.mark.long
def test_promtool_accepts_the_metrics_and_the_alerts(shards):
    assert run(require("promtool"), "check", "rules", ALERTS).returncode == 0
    pages = [get(server.announced("metrics"), "/metrics") for server in shards.processes]
    for page in pages:
        command = [require("promtool"), "check", "metrics"]
        result = subprocess.run(command, input=page, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
    served = set(re.findall(r"# TYPE (\w+)", pages[0]))
    assert set(re.findall(r"stepwell_\w+", ALERTS.read_text())) <= served


@pytest.mark.long
def test_each_alert_fires_on_its_trouble_alone(tmp_path):
    """Each case is three hours of samples, one a minute, from a cluster that is healthy except for
    the series given."""
    healthy = {
        "stepwell_step": "0+60x180",
        "stepwell_skipped_steps_total": "0+1x180",
        "stepwell_trainer_late_seconds_total": "0+6x180",
        "stepwell_checkpoint_age_seconds": "300x180",
        **dict.fromkeys(["stepwell_failed", "stepwell_shards_away"], "0x180"),
        "stepwell_waiting_seconds": "1x180",
        "stepwell_checkpoint_failing": "0x180",
    }
    troubles = {
        None: {},
        "StepwellJobLostItsState": {"stepwell_failed": "1x180"},
        "StepwellShardAway": {"stepwell_shards_away": "1x180"},
        "StepwellLeadAway": dict.fromkeys(healthy, "0x60"),
        "StepwellJobWaiting": {"stepwell_waiting_seconds": "0+60x180"},
        "StepwellStraggler": {"stepwell_trainer_late_seconds_total": "0+40x180"},
        "StepwellSkippingSteps": {"stepwell_skipped_steps_total": "0+10x180"},
        "StepwellCheckpointFailing": {"stepwell_checkpoint_failing": "1x180"},
        "StepwellCheckpointOld": {"stepwell_checkpoint_age_seconds": "0+60x180"},
        "StepwellNeverSaved": {"stepwell_checkpoint_age_seconds": "_"},
    }
    assert {*re.findall(r"alert: (\w+)", ALERTS.read_text()), None} == troubles.keys()
    cases = [
        {
            "interval": "1m",
            "input_series": [
                {"series": name, "values": values} for name, values in (healthy | changes).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "3h",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}]
                    * bool(alert),
                }
            ],
        }
        for alert, changes in troubles.items()
    ]
    (tmp_path / "cases").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))
    result = run(require("promtool"), "test", "rules", tmp_path / "cases")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.long
def test_every_query_of_the_dashboard_returns_data(query):
    panels = json.loads((CHART / "files" / "dashboard.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        expression = target["expr"].replace("$__rate_interval", "1m").replace("$job_name", "(?s).*")
        assert wait_until(lambda expression=expression: query(expression))
    assert query("stepwell_step")[0]["metric"]["job_name"] == JOB
    assert wait_until(lambda: query("stepwell_gradient_norm > 0"))
    assert not query('ALERTS{alertstate="firing"}')


def test_the_norms_are_those_of_the_steps_gradients(shards):
    command = [require("grpcurl"), "-plaintext", "-d", '{"limit": 3}', shards.address]
    answer = json.loads(run(*command, "stepwell.v1.State/GetGradientNorms").stdout)
    step = int(answer["step"]) - 1
    norms = {
        tensor.name: np.linalg.norm(tensor.tile(tensor.gradients()[step % 7]).astype("float64"))
        for tensor in ODD_MODEL
        if tensor.trains_at(step)
    }
    largest = sorted(norms.items(), key=lambda item: -item[1])[:3]
    assert [(each["tensor"], each["norm"]) for each in answer["tensors"]] == [
        (name, pytest.approx(norm, rel=1e-6)) for name, norm in largest
    ]
    assert answer["norm"] == pytest.approx(np.linalg.norm(list(norms.values())), rel=1e-6)


def test_top_shows_the_pace_and_the_largest_gradient_with_names_as_text(shards):
    shown = wait_until(
        lambda: re.search(
            r"(?s).*, [1-9][\d.e+]* steps a second.*",
            shards.cli("top", "--count=1", "--interval=0.3").stdout,
        )
    )[0]
    assert "\x1b" not in shown
    assert re.search(r'gradient .*\n +[\d.]+ +a "tensor"/.*\\x0a\\x1b\[2J\n', shown), shown


def test_each_log_line_is_one_json_object(shards):
    entries = [json.loads(line) for line in shards.logs().splitlines()]
    assert all(entry.keys() == {"time", "level", "shard", "message"} for entry in entries)
    assert any('a "job"/' in entry["message"] for entry in entries)


def test_the_bytes_are_the_models_for_the_first_weights_and_each_step(cluster):
    started = cluster(flags=["--metrics-listen=127.0.0.1:0"])
    model = [Tensor("w", (5000,))]
    with host_process(LIBRARY) as make, closing_factory(make) as new_trainers:
        new_trainers(started, model, transport="grpc").train(3)
    page = get(started.processes[0].announced("metrics"), "/metrics")
    for name in ("received", "sent"):
        assert f'stepwell_{name}_bytes_total{{transport="grpc"}} {(1 + 3) * 4 * 5000}\n' in page
        assert f'stepwell_{name}_bytes_total{{transport="shared_memory"}} 0\n' in page
