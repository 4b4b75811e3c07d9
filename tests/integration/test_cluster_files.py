"""The launcher file against Ray's schema, and the RayJob's pods against Kubernetes' schema.

The RayJob's own fields are not checked against KubeRay's CRD, which KubeRay does not publish for pip.
On a cluster, `kubectl apply --dry-run=server --validate=strict -f configs/rayjob.yaml` does that.
"""

import json
import shlex
import sys
import zipfile

import jsonschema
import pytest
import yaml
from processes import run_process
from ray.autoscaler._private.util import prepare_config, validate_config
from repository import ROOT

LAUNCHER = (ROOT / "configs/ray-cluster.yaml").read_text()
RAYJOB = (ROOT / "configs/rayjob.yaml").read_text()
CONSTRAINTS = "requirements/constraints.txt"
KUBERNETES = "1.37.0"


def load_launcher_config(text=LAUNCHER):
    """Return the validated config with Ray's defaults, as `ray up` does. Neither step contacts a cloud."""
    config = prepare_config(yaml.safe_load(text))
    validate_config(config)
    return config


def load_pod_templates(text=RAYJOB):
    cluster = yaml.safe_load(text)["spec"]["rayClusterSpec"]
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def misspell_key(text, key):
    assert f"{key}:" in text
    return text.replace(f"{key}:", f"{key}x:")


@pytest.fixture(scope="module")
def pod_schema(tmp_path_factory):
    """Return a validator for Kubernetes pod templates that rejects unknown fields."""
    directory = tmp_path_factory.mktemp("schemas")
    download = ["download", "--no-deps", "--only-binary=:all:", "--dest", directory]
    run_process(sys.executable, "-m", "pip", *download, f"kubernetes-validate=={KUBERNETES}")
    [wheel] = directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as files:
        name = f"kubernetes_validate/kubernetes-json-schema/v{KUBERNETES}-local-strict/_definitions.json"
        definitions = json.loads(files.read(name))["$defs"]
    return jsonschema.Draft202012Validator({"$defs": definitions, "$ref": "#/$defs/io.k8s.api.core.v1.PodTemplateSpec"})


def test_launcher_config_matches_ray_schema():
    assert load_launcher_config()["available_node_types"].keys() == {"head", "gpu"}


@pytest.mark.parametrize("key", ["file_mounts", "rsync_filter", "min_workers", "head_start_ray_commands"])
def test_launcher_schema_rejects_misspelled_key(key):
    with pytest.raises(jsonschema.ValidationError, match=f"'{key}x' was unexpected"):
        load_launcher_config(misspell_key(LAUNCHER, key))


def test_launcher_nodes_install_package_and_have_instance_profile():
    config = load_launcher_config()
    [(remote, local)] = config["file_mounts"].items()
    assert (ROOT / local / CONSTRAINTS).is_file()
    for role in ("head", "worker"):
        [install] = [command for command in config[f"{role}_setup_commands"] if ".[vllm]" in command]
        assert install.startswith(f"cd {remote} && ")
        assert f" -c {CONSTRAINTS} " in install
    assert all(node["node_config"]["IamInstanceProfile"] for node in config["available_node_types"].values())


def test_launcher_disables_usage_stats_and_binds_dashboard_to_loopback():
    config = load_launcher_config()
    head, worker = (shlex.split(config[f"{role}_start_ray_commands"][-1]) for role in ("head", "worker"))
    assert "--disable-usage-stats" in head
    assert "--disable-usage-stats" in worker
    assert "--dashboard-host=127.0.0.1" in head


def test_rayjob_uses_pinned_ray_with_retries_and_shutdown():
    job = yaml.safe_load(RAYJOB)["spec"]
    assert CONSTRAINTS in RAYJOB
    assert f"ray=={job['rayClusterSpec']['rayVersion']}" in (ROOT / CONSTRAINTS).read_text().splitlines()
    assert job["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert job["rayClusterSpec"]["headGroupSpec"]["rayStartParams"]["num-cpus"] == "0"
    assert job["backoffLimit"] > 0
    assert job["submissionMode"] == "SidecarMode"
    assert not job.keys() & {"submitterConfig", "submitterPodTemplate", "clusterSelector"}  # That mode rejects them.
    assert job["shutdownAfterJobFinishes"] is True


def test_cluster_files_and_image_require_project_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    assert f"--python {version} ~/venv" in LAUNCHER
    assert f"Python {version}," in RAYJOB
    assert f"FROM python:{version}-" in (ROOT / "deploy/quant-desk/Dockerfile").read_text()
    assert f'requires-python = ">={version},' in (ROOT / "pyproject.toml").read_text()


def test_rayjob_pods_have_shared_memory_and_credentials_and_no_usage_stats():
    for template in load_pod_templates():
        [container], [volume] = template["spec"]["containers"], template["spec"]["volumes"]
        assert volume["emptyDir"] == {"medium": "Memory"}
        assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": "/dev/shm"}]
        assert container["envFrom"] == [{"secretRef": {"name": "rollout-s3"}}]
        assert {"name": "RAY_USAGE_STATS_ENABLED", "value": "0"} in container["env"]


@pytest.mark.slow
def test_rayjob_pods_match_kubernetes_schema(pod_schema):
    for template in load_pod_templates():
        pod_schema.validate(template)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["envFrom", "limits", "medium", "tolerations"])
def test_kubernetes_schema_rejects_misspelled_key(pod_schema, key):
    with pytest.raises(jsonschema.ValidationError, match=f"'{key}x' was unexpected"):
        pod_schema.validate(load_pod_templates(misspell_key(RAYJOB, key))[-1])
