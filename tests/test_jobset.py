import re

import pytest

from rig import fuzz
from tpulaunch.cli import main, run


@pytest.fixture
def render(capfd):
    import yaml
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

    def render(*words):
        assert main(["jobset", "--image", "example.test/train:1", *words]) == 0
        manifest = yaml.safe_load(capfd.readouterr().out)
        # The models check each type and drop keys that the schema lacks.
        assert JobsetV1alpha2JobSet.from_dict(manifest).to_dict() == manifest
        return manifest

    return render


def parts(manifest):
    (replicated,) = manifest["spec"]["replicatedJobs"]
    job = replicated["template"]["spec"]
    pod = job["template"]["spec"]
    return replicated, job, pod, pod["containers"][0]


@pytest.mark.parametrize(
    ("kind", "label", "topology", "hosts", "chips"),
    [
        ("v6e-16", "tpu-v6e-slice", "4x4", 4, "4"),
        ("v6e-8", "tpu-v6e-slice", "2x4", 1, "8"),
        ("v5e-1", "tpu-v5-lite-podslice", "1x1", 1, "1"),
        ("v5e-256", "tpu-v5-lite-podslice", "16x16", 64, "4"),
        ("v4-32", "tpu-v4-podslice", "2x2x4", 4, "4"),
        ("v3-8", "tpu-v3-device", "2x2", 1, "4"),
        ("v5p-8", "tpu-v5p-slice", "2x2x1", 1, "4"),
        ("tpu7x-128", "tpu7x", "4x4x4", 16, "4"),
    ],
)
def test_the_shape(render, kind, label, topology, hosts, chips):
    manifest = render("--type", kind, "--slices", "2", "--max-restarts", "3", "My_Train.py")
    replicated, job, pod, container = parts(manifest)
    assert list(pod["nodeSelector"].values()) == [label, topology]
    assert (replicated["replicas"], job["parallelism"], job["completions"]) == (2, hosts, hosts)
    assert container["resources"] == {"limits": {"google.com/tpu": chips}}
    assert (job["backoffLimit"], pod["restartPolicy"]) == (0, "Never")
    assert manifest["spec"]["failurePolicy"] == {"maxRestarts": 3}
    assert manifest["metadata"]["name"] == "my-train"
    assert container["command"] == ["tpulaunch", "run", "--require-tpu", "My_Train.py"]


def test_what_a_real_cluster_needs(render):
    words = "--type=v5e-8 --chips-per-host=4 --spot --queue=team --service-account=trainer "
    words += "--selector=pool=a --toleration=dedicated:NoExecute --network=host"
    manifest = render(*words.split(), "train.py")
    _, job, pod, container = parts(manifest)
    assert (job["parallelism"], container["resources"]["limits"]) == (2, {"google.com/tpu": "4"})
    assert manifest["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "team"}
    selectors = {"pool": "a", "cloud.google.com/gke-spot": "true"}
    reserved = parts(render("--type=v5e-8", "--reservation=ours", "train.py"))[2]
    assert reserved["nodeSelector"]["cloud.google.com/reservation-name"] == "ours"
    assert (
        pod["nodeSelector"].items() >= selectors.items() and pod["serviceAccountName"] == "trainer"
    )
    assert pod["tolerations"] == [
        {"key": "cloud.google.com/gke-spot", "operator": "Equal", "value": "true"},
        {"key": "dedicated", "operator": "Exists", "effect": "NoExecute"},
    ]
    assert (pod["hostNetwork"], pod["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    (restart,) = manifest["spec"]["failurePolicy"]["rules"]
    assert restart["action"].endswith("IgnoreMaxRestarts") and job["podFailurePolicy"]["rules"]


def test_a_shape_that_needs_more_is_pointed_out(call):
    def warnings(*words):
        return call("jobset", "--image=i", *words, "train.py").stderr

    selector = warnings("--type=tpu7x-128").partition("needs ")[2].split(",")[0].split()
    assert not warnings("--type=tpu7x-128", *selector)
    assert "multislice" in warnings("--type=v6e-8", "--slices=2")


def test_a_restart_by_kubernetes_is_a_restart(render, project):
    *_, container = parts(render("--type=v6e-8", "--on-restart=--resume 'a b'", "train.py"))
    (count,) = container["env"]
    assert "restart-attempt" in count["valueFrom"]["fieldRef"]["fieldPath"]
    project.write("train.py", "import sys\nprint(sys.argv[1:])")
    words = [word for word in container["command"][1:] if word != "--require-tpu"]
    shown = [project.cli(*words, env={count["name"]: restarts}).stdout for restarts in "01"]
    assert shown == ["[]\n", "['--resume', 'a b']\n"]


@pytest.mark.parametrize("seed", range(40))
def test_text_stays_text(render, monkeypatch, seed):
    def as_kubernetes_expands(text):
        return re.sub(
            r"\$\$|\$\(\w+\)", lambda found: "$" if found[0] == "$$" else "EXPANDED", text
        )

    args, value = fuzz.words(seed), "".join(fuzz.words(-seed))
    options = ["--type=v6e-16", "--ranks=0,2", "--grace=2m", f"--env=NOTE={value}"]
    *_, pod, container = parts(render(*options, "-m", "pkg.train", *args))
    monkeypatch.setenv("NOTE", as_kubernetes_expands(container["env"][0]["value"]))
    command = list(map(as_kubernetes_expands, container["command"]))
    parsed, operands = run.COMMANDS["run"].parse("run", command[2:])
    assert operands == ["-m", "pkg.train", *args]
    assert (parsed.job.ranks, parsed.job.grace, parsed.job.env) == ((0, 2), 120, {"NOTE": value})
    assert pod["terminationGracePeriodSeconds"] > 120


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--type=v6e-16", "--env=HF_TOKEN=abcdefgh", "a.py"], "--secret"),
        (["--type=v6e-16", "a.py", "--hub_token", "abcdefgh"], "--secret"),
        (["--type=v2-8", "a.py"], "tpu create"),
        (["--type=v6e-16", "--name=Big", "a.py"], "lower-case"),
        (["a.py"], "--type v6e-16"),
    ],
)
def test_refusals(refused, words, advice):
    message = refused("jobset", "--image=i", *words)
    assert advice in message and "abcdefgh" not in message
