"""Helm's own checks of the chart, and a real API server's."""

import base64
import json
import re
import socket
import subprocess
from contextlib import ExitStack

import pytest

from deploy.manifests import CHART, NAMESPACE, example, helm, render, template
from harness import require, run, wait_until

pytestmark = pytest.mark.long

VARIANTS = {
    "cpu": (),
    "gpu": (
        "device=gpu",
        "shards=1",
        "checkpoints.url=s3://a/b",
        "checkpoints.credentialsSecret=c",
    ),
    "open": ("security.enabled=false", "networkPolicy.enabled=false", "env.STEPWELL_MAX_JOBS=a b"),
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    """A kubeconfig for a new API server, whose namespace admits only `restricted` pods."""
    folder = tmp_path_factory.mktemp("kubernetes")
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, key, config = free_port(), folder / "key", folder / "config"
    curve = ("-name", "prime256v1")
    assert run(require("openssl"), "ecparam", *curve, "-genkey", "-out", key).returncode == 0
    (folder / "tokens").write_text("admin-token,admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    context = {"cluster": "test", "user": "admin", "namespace": NAMESPACE}
    settings = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": "admin-token"}}],
        "contexts": [{"name": "test", "context": context}],
        "current-context": "test",
    }
    config.write_text(json.dumps(settings))
    commands = [
        f"etcd --data-dir={folder}/etcd --unsafe-no-fsync --listen-client-urls={etcd}"
        f" --advertise-client-urls={etcd} --listen-peer-urls={peers}",
        f"kube-apiserver --etcd-servers={etcd} --cert-dir={folder} --secure-port={port}"
        " --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none"
        f" --token-auth-file={folder}/tokens --service-cluster-ip-range=10.0.0.0/24"
        f" --service-account-issuer=test --service-account-key-file={key}"
        f" --service-account-signing-key-file={key} --disable-admission-plugins=ServiceAccount",
    ]
    with ExitStack() as cleanup, (folder / "log").open("w") as log:
        for program, *flags in map(str.split, commands):
            server = cleanup.enter_context(subprocess.Popen([require(program), *flags], stderr=log))
            cleanup.callback(server.kill)
        wait_until(lambda: "Serving securely" in (folder / "log").read_text())
        wait_until(lambda: kubectl(config, "get", "--raw=/readyz").returncode == 0)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        namespace = {"kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": labels}}
        assert create(config, {"apiVersion": "v1", **namespace}).returncode == 0
        yield config


def kubectl(config, *arguments):
    flags = (f"--kubeconfig={config}", f"--cache-dir={config.parent}/cache")
    return run(require("kubectl"), *flags, *arguments)


def create(config, *objects, flags=()):
    path = config.with_name("objects.json")
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    return kubectl(config, "create", "--validate=strict", f"--filename={path}", *flags)


def pod_of(workload):
    """Return a workload's pod. No controller runs here to make it, and only a pod is held to the
    namespace's security level."""
    template = workload["spec"]["template"]
    return {"apiVersion": "v1", "kind": "Pod", **template, "metadata": {"name": "pod"}}


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_it_passes_lint_and_its_pods_are_admitted_as_restricted(kubeconfig, settings):
    linted = helm("lint", "--strict", CHART, *(f"--set={each}" for each in settings))
    assert linted.returncode == 0, linted.stdout
    objects = render(*settings)
    pod = pod_of(objects["StatefulSet", "stepwell"])
    result = create(kubeconfig, *objects.values(), pod, flags=["--dry-run=server"])
    assert result.returncode == 0, result.stderr
    limits = pod["spec"]["containers"][0]["resources"]["limits"]
    assert limits.get("nvidia.com/gpu") == (1 if "device=gpu" in settings else None)


def test_the_examples_are_admitted_and_a_pod_that_may_be_root_is_not(kubeconfig):
    job, pod = example("elastic-job"), example("multi-gpu-pod")
    result = create(kubeconfig, job, pod_of(job), pod, flags=["--dry-run=server"])
    assert result.returncode == 0, result.stderr
    del pod["spec"]["securityContext"]
    assert "violates PodSecurity" in create(kubeconfig, pod, flags=["--dry-run=server"]).stderr


def test_an_upgrade_keeps_the_secrets(kubeconfig):
    def secrets_after(*command):
        flags = (f"--kubeconfig={kubeconfig}", f"--namespace={NAMESPACE}")
        result = helm(*command, "kept", CHART, *flags)
        assert result.returncode == 0, result.stderr
        names = ("kept-shard", "kept-trainer", "kept-reader")
        found = kubectl(kubeconfig, "get", "secrets", *names, "--output=json").stdout
        return [secret["data"] for secret in json.loads(found)["items"]]

    shard, trainer, reader = secrets_after("install")
    assert (trainer["token"], reader["token"]) == (shard["token"], shard["read-token"])
    assert not {shard["shard-token"], shard["tls.key"]} & {*trainer.values(), *reader.values()}
    assert secrets_after("upgrade", "--set=logJson=false") == [shard, trainer, reader]


def test_the_number_of_shards_changes_only_once_they_are_gone(kubeconfig):
    flags = ("resized", CHART, f"--kubeconfig={kubeconfig}", f"--namespace={NAMESPACE}")
    assert helm("install", *flags).returncode == 0
    refusal = helm("upgrade", *flags, "--set=shards=3").stderr
    remedy = re.search(r"first run: kubectl (.*) --cascade=foreground", refusal)[1]
    # No controller runs here to finish a deletion in the foreground.
    assert kubectl(kubeconfig, *remedy.split()).returncode == 0
    result = helm("upgrade", *flags, "--set=shards=3")
    assert result.returncode == 0, result.stderr
    found = kubectl(kubeconfig, "get", "statefulset", "resized", "--output=json").stdout
    assert json.loads(found)["spec"]["replicas"] == 3


def test_the_certificate_has_each_name_of_the_leads_service(tmp_path):
    data = render()["Secret", "stepwell-shard"]["data"]
    for name in ("ca.crt", "tls.crt"):
        (tmp_path / name).write_bytes(base64.b64decode(data[name]))
    verify = (require("openssl"), "verify", "-CAfile", tmp_path / "ca.crt", "-verify_hostname")
    for domain in ("", f".{NAMESPACE}", f".{NAMESPACE}.svc", f".{NAMESPACE}.svc.cluster.local"):
        assert run(*verify, f"stepwell{domain}", tmp_path / "tls.crt").returncode == 0, domain


@pytest.mark.parametrize("setting", ["shard=3", "shards=0", "device=tpu", "checkpoints.url=/data"])
def test_a_wrong_value_is_refused_by_name(setting):
    result = template(setting)
    assert result.returncode != 0
    assert setting.split("=")[0].split(".")[-1] in result.stderr


def test_a_stopping_shard_keeps_trying_for_most_of_its_grace_period():
    objects = render("terminationGracePeriodSeconds=100", "checkpoints.everySeconds=0")
    shards = objects["StatefulSet", "stepwell"]
    env = {
        each["name"]: each.get("value")
        for each in shards["spec"]["template"]["spec"]["containers"][0]["env"]
    }
    assert (env["STEPWELL_STOP_SECONDS"], env["STEPWELL_CHECKPOINT_EVERY_SECONDS"]) == ("90", "0")


def test_the_monitor_scrapes_a_port_that_the_shards_have():
    objects = render("monitoring.podMonitor=true", "monitoring.rules=true")
    monitor, shards = objects["PodMonitor", "stepwell"], objects["StatefulSet", "stepwell"]
    ports = shards["spec"]["template"]["spec"]["containers"][0]["ports"]
    assert monitor["spec"]["selector"] == shards["spec"]["selector"]
    assert monitor["spec"]["podMetricsEndpoints"][0]["port"] in [port["name"] for port in ports]
    assert objects["PrometheusRule", "stepwell"]["spec"]["groups"][0]["rules"]
