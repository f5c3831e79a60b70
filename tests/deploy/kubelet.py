"""Runs pods as processes: each with its own network namespace and address, its own mounts, and the
command, variables and probes that its manifest gives it. Names resolve through a shared hosts file.
"""

import base64
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack

from deploy.manifests import NAMESPACE
from harness import BUILD, DEADLINE_SECONDS, LIBRARY, ROOT, run
from pytorch import namespace

PROBE = """import grpc, sys
check = grpc.insecure_channel(sys.argv[1]).unary_unary("/grpc.health.v1.Health/Check")
assert check(b"", timeout=float(sys.argv[2]), wait_for_ready=True) == b"\\x08\\x01"
"""
# The variables that the container images would provide.
IMAGE_ENV = {
    "PATH": os.pathsep.join([str(BUILD / "bin"), os.path.dirname(sys.executable), os.defpath]),
    "PYTHONPATH": str(ROOT / "client" / "python"),
    "STEPWELL_LIBRARY": str(LIBRARY),
    "OMP_NUM_THREADS": "1",
}


def variables(container, metadata):
    """Return a container's variables as the kubelet would, with the downward API and $(NAME)."""
    env = {}
    for entry in container["env"]:
        if "value" in entry:
            env[entry["name"]] = re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], entry["value"])
            continue
        path = entry["valueFrom"]["fieldRef"]["fieldPath"]
        field, key = re.fullmatch(r"metadata\.(\w+)(?:\['(.*)'\])?", path).groups()
        env[entry["name"]] = metadata[field][key] if key else metadata[field]
    return env


class Node(ExitStack):
    def __init__(self, folder, objects):
        super().__init__()
        self._folder, self._objects = folder, objects
        self._numbers = itertools.count(2)
        self._addresses = {}
        bridge = (
            "link add pods type bridge",
            "address add 192.0.2.1/24 dev pods",
            "link set pods up",
        )
        self._holder = self.enter_context(namespace.private_machine(*(f"ip {c}" for c in bridge)))
        self._hosts = folder / "hosts"
        self._hosts.touch()

    def start(self, template, metadata, names=()):
        """Return the pod's process, once it has passed its probes. `names` then resolve to it."""
        number = next(self._numbers)
        address, spec = f"192.0.2.{number}", template["spec"]
        (container,) = spec["containers"]
        env = {**IMAGE_ENV, **variables(container, metadata)}
        setup = " && ".join([*self._mounts(spec, number), "echo", "read -r wired", 'exec "$@" >&2'])
        command = ["unshare", "--net", "--mount", "sh", "-c", setup, "pod", *container["command"]]
        with (log := self._folder / f"{metadata['name']}-{number}.log").open("w") as output:
            pod = subprocess.Popen(
                [
                    shutil.which("nsenter"),
                    *namespace.wrapper(self._holder)[1:],
                    f"--wd={ROOT}",
                    *command,
                ],
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
            )
        self.enter_context(pod)
        self.callback(pod.kill)
        assert pod.stdout.readline(), log.read_text()
        self._connect(pod.pid, number, address)
        self._addresses |= dict.fromkeys(names, address)
        self._hosts.write_text("".join(f"{a} {name}\n" for name, a in self._addresses.items()))
        pod.stdin.write(b"\n")
        pod.stdin.close()
        pod.log, pod.env = log.read_text, env
        for port in {probe["grpc"]["port"] for key, probe in container.items() if "Probe" in key}:
            target = f"{address}:{port}"
            result = self.run(sys.executable, "-c", PROBE, target, str(DEADLINE_SECONDS / 2))
            assert result.returncode == 0, pod.log()
        return pod

    def run(self, *command):
        return run(*namespace.wrapper(self._holder), *command)

    def execute(self, pod, *command):
        """Run a command in a pod, as `kubectl exec` does."""
        return run(
            *namespace.wrapper(pod.pid), *command, env={**pod.env, "PATH": os.environ["PATH"]}
        )

    def _connect(self, pid, number, address):
        outside = f"ip link add pod{number} master pods up type veth peer name eth0 netns {pid}"
        inside = f"ip address add {address}/24 dev eth0 && ip link set eth0 up && ip link set lo up"
        for holder, script in ((self._holder, outside), (pid, inside)):
            result = run(*namespace.wrapper(holder), "sh", "-c", f"{script}; echo $?")
            assert result.stdout == "0\n", result.stderr

    def _mounts(self, spec, number):
        etc = self._folder / f"etc-{number}"
        etc.mkdir()
        (etc / "hosts").symlink_to(self._hosts)
        (etc / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        shutil.copy("/etc/ld.so.cache", etc)
        yield f"mount --bind {shlex.quote(str(etc))} /etc && mount -t tmpfs none /var/lib"
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in spec["containers"][0]["volumeMounts"]:
            # An emptyDir at /tmp would hide this test's files.
            if source := self._volume_folder(volumes[mount["name"]]):
                path = mount["mountPath"]
                yield f"mkdir {path} && mount --bind {shlex.quote(str(source))} {path}"

    def _volume_folder(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            key = "PersistentVolumeClaim", claim["claimName"]
        elif secret := volume.get("secret"):
            key = "Secret", secret["secretName"]
        else:
            return None
        source = self._folder / key[1]
        if not source.exists():
            source.mkdir()
            for name, data in self._objects[key].get("data", {}).items():
                (source / name).write_bytes(base64.b64decode(data))
        return source

    def start_shard(self, index):
        """Start a shard's pod, with the names that the chart's Services give it."""
        spec = self._objects["StatefulSet", "stepwell"]["spec"]
        name = f"stepwell-{index}"
        labels = {
            **spec["template"]["metadata"]["labels"],
            "apps.kubernetes.io/pod-index": str(index),
            "statefulset.kubernetes.io/pod-name": name,
        }
        names = []
        for (kind, service), each in self._objects.items():
            if kind != "Service" or not each["spec"]["selector"].items() <= labels.items():
                continue
            if service == spec["serviceName"]:
                names.append(f"{name}.{service}.{NAMESPACE}.svc")
            else:
                names += [service, f"{service}.{NAMESPACE}.svc"]
        return self.start(spec["template"], {"name": name, "labels": labels}, names)
