"""The manifests as the real `kubectl kustomize` renders them, and their commands run here. No cluster is involved."""

import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.request
import zipfile
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from deepseed_callbacks import load_run
from tests.browser import get_json
from tests.prerequisites import require_kubectl, require_package_index, require_recent_kubectl
from tests.recipes.jobs import INTEGRATIONS, assert_one_epoch_of_tiny_gpt, call, environment, free_port, started
from tests.support import ROOT, until

FOLDERS = sorted(path.parent.name for path in INTEGRATIONS.glob("kubernetes/*/kustomization.yaml"))
DOCKERFILE = (INTEGRATIONS / "docker/Dockerfile").read_text()
SECRETS = {("deepseed-token", "token"): "0123456789abcdef" * 3}


@cache
def rendered(folder):
    """The folder's objects, by kind."""
    kubectl = require_kubectl()
    # Some builds of kubectl ask the current cluster for its version first. This one is a port of ours that refuses.
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        cluster = {"name": "none", "cluster": {"server": f"http://127.0.0.1:{nobody.getsockname()[1]}"}}
        context = {"name": "none", "context": {"cluster": "none"}}
        Path("kubeconfig").write_text(
            yaml.dump({"clusters": [cluster], "contexts": [context], "current-context": "none"})
        )
        alone = environment(HOME=os.getcwd(), KUBECONFIG=os.path.abspath("kubeconfig"))
        output_of = partial(subprocess.check_output, env=alone, text=True, timeout=120)
        require_recent_kubectl(output_of([kubectl, "version", "--client"]))
        text = output_of([kubectl, "kustomize", INTEGRATIONS / "kubernetes" / folder])
    return {item["kind"]: item for item in yaml.safe_load_all(text)}


def workload(folder):
    objects = rendered(folder)
    return objects.get("Job") or objects["Deployment"]


def pod_and_container(folder):
    pod = workload(folder)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container


def copy_as_the_image_does(root):
    allowed = re.findall(r"^!(\S+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for line in re.findall(r"^COPY (.+)$", DOCKERFILE, re.MULTILINE):
        *sources, destination = line.split()
        target = root / destination.lstrip("/")
        target.mkdir(parents=True, exist_ok=True)
        for source in sources:
            assert source in allowed
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(ROOT / source, target)


def start_here(folder, root, places, **variables):
    """Start the container's command as the kubelet would, with its paths under ``root`` and ``places`` on loopback."""

    def here(text):
        text = re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)
        text = re.sub("|".join(map(re.escape, places)), lambda match: places[match[0]], text)
        return f"{root}{text}" if text.startswith("/") else text

    _, container = pod_and_container(folder)
    for entry in container["env"]:
        secret = entry.get("valueFrom", {}).get("secretKeyRef")
        variables[entry["name"]] = SECRETS[secret["name"], secret["key"]] if secret else here(entry["value"])
    copy_as_the_image_does(root)
    for mount in container["volumeMounts"]:
        Path(here(mount["mountPath"])).mkdir(parents=True)
    return started(list(map(here, container["command"])), here(container.get("workingDir", "/")), **variables)


def answers(url):
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as reply:
        return reply.status == 200
    return False


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_object_fits_the_kubernetes_schema_with_no_unknown_field(folder):
    for item in rendered(folder).values():
        kubernetes_validate.validate(item, "1.34", strict=True)


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_pods_run_as_the_images_user_and_their_service_and_volumes_find_them(folder):
    pod, container = pod_and_container(folder)
    assert container["image"] == re.search(r"docker build .* -t (\S+)", DOCKERFILE)[1]
    user = int(re.search(r"^USER (\d+)$", DOCKERFILE, re.MULTILINE)[1])
    assert pod["securityContext"]["runAsNonRoot"] and pod["securityContext"]["runAsUser"] == user > 0
    assert rendered(folder)["Service"]["spec"]["selector"] == workload(folder)["spec"]["template"]["metadata"]["labels"]
    assert [mount["name"] for mount in container["volumeMounts"]] == [volume["name"] for volume in pod["volumes"]]


def test_the_servers_runs_are_on_its_claim():
    pod, container = pod_and_container("server")
    (mount,) = (each for each in container["volumeMounts"] if container["command"][2].startswith(each["mountPath"]))
    claim = {"claimName": rendered("server")["PersistentVolumeClaim"]["metadata"]["name"]}
    assert {"name": mount["name"], "persistentVolumeClaim": claim} in pod["volumes"]


def test_the_gpu_job_differs_only_in_its_limits():
    (_, cpu), (_, gpu) = pod_and_container("training"), pod_and_container("training-gpu")
    assert gpu["resources"]["limits"]["nvidia.com/gpu"] == 1 and gpu | {"resources": cpu["resources"]} == cpu


def test_the_files_that_the_image_copies_build_the_package(tmp_path):
    require_package_index()
    copy_as_the_image_does(tmp_path)
    call(sys.executable, "-m", "build", "--wheel", "--outdir", "wheel", tmp_path / "opt/deepseed")
    with zipfile.ZipFile(next(Path("wheel").glob("*.whl"))) as wheel:
        assert {"deepseed_callbacks/cli/serve.py", "deepseed_callbacks/dashboards/index.html"} <= set(wheel.namelist())


def test_the_jobs_two_nodes_push_one_run_to_the_server(tmp_path):
    service, job, peers = rendered("server")["Service"], workload("training"), rendered("training")["Service"]
    (_, container), (pod, _) = pod_and_container("server"), pod_and_container("training")
    ((exposed,), (listening,)), port = (service["spec"]["ports"], container["ports"]), free_port()
    assert exposed["targetPort"] == listening["name"]
    assert pod["subdomain"] == peers["metadata"]["name"] and peers["spec"]["clusterIP"] == "None"
    assert job["spec"]["completionMode"] == "Indexed" and job["spec"]["completions"] == job["spec"]["parallelism"]
    # The keys are the names that the cluster would resolve, so a wrong name in a manifest finds nobody.
    places = {
        "--host=0.0.0.0": "--host=127.0.0.1",
        f"--port={listening['containerPort']}": f"--port={port}",
        f"//{service['metadata']['name']}:{exposed['port']}/": f"//127.0.0.1:{port}/",
        f"={job['metadata']['name']}-0.{pod['subdomain']}": "=127.0.0.1",
        "--master-port=29500": f"--master-port={free_port()}",
    }
    assert all(place in yaml.dump([container, pod], width=999) for place in places)
    with ExitStack() as stack:
        server = stack.enter_context(start_here("server", tmp_path / "server", places))
        probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
        assert {probe["port"] for probe in probes} == {listening["name"]}
        until(lambda: all(answers(f"http://127.0.0.1:{port}{probe['path']}") for probe in probes), 240)
        nodes = [
            stack.enter_context(start_here("training", tmp_path / index, places, JOB_COMPLETION_INDEX=index))
            for index in map(str, range(job["spec"]["completions"]))
        ]
        outputs = [node.finish() for node in nodes] + [server.output]
        assert get_json(f"http://127.0.0.1:{port}/api/status")["state"] == "finished"
    pushed = load_run(tmp_path / "server/data/runs")
    assert_one_epoch_of_tiny_gpt(pushed, ranks=2)
    assert pushed.scalars.equals(load_run(tmp_path / "0/scratch").scalars)
    assert not any(secret in output for secret in SECRETS.values() for output in outputs)
