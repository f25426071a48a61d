"""What a job has under the stock launchers, and so must have under tpulaunch."""

import os
import signal

import pytest

from rig import needs
from rig.project import TWO_CHIPS, fake_host, is_older_than, wait_until

pytestmark = [pytest.mark.launch, needs.namespaces, needs.package("torch_xla")]


@pytest.mark.image
def test_every_way_of_printing_from_one_rank_is_shown_and_shown_once(project):
    source = """
    import torch_xla.core.xla_model as xm
    from accelerate import Accelerator
    accelerator = Accelerator()
    assert accelerator.process_index != accelerator.local_process_index
    print("everyone")
    accelerator.print("accelerator.print")
    xm.master_print("master_print")
    if accelerator.is_main_process:
        print("is_main_process")
    """
    project.write("train.py", source)
    shown = project.run("train.py", on=TWO_CHIPS).stdout.split()
    assert sorted(shown) == ["accelerator.print", "everyone", "is_main_process", "master_print"]


def test_under_torchrun_the_rank_that_xla_numbers_zero_is_shown(project):
    source = """
    import os, torch.distributed as dist, torch_xla.distributed.xla_backend
    dist.init_process_group("xla", init_method="xla://")
    if dist.get_rank() == 0:
        print("RANK", os.environ["RANK"])
    """
    project.write("train.py", source)
    assert project.run("train.py", on=TWO_CHIPS).stdout == "RANK 1\n"


@pytest.mark.parametrize("call", ["main(0)", "torch_xla.launch(main)"])
def test_finished_ranks_stay_until_the_last_has_saved(project, call):
    source = f"""
    import os, time, torch, torch_xla, torch_xla.core.xla_model as xm
    def main(index):
        _, other = xm.all_gather(torch.tensor([os.getpid()], device="xla")).tolist()
        if torch_xla.runtime.global_ordinal() == 0:
            time.sleep(3)
            print("State:\\tS" in open(f"/proc/{{other}}/status").read())
    if __name__ == "__main__":
        {call}
    """
    project.write("train.py", source)
    assert project.run("train.py", on=TWO_CHIPS).stdout.endswith("True\n")


@pytest.mark.image
def test_bf16_from_accelerates_config_reaches_the_preloaded_libraries(project):
    source = """
    import torch
    from accelerate import Accelerator
    from transformers import BertConfig, BertForSequenceClassification
    torch.manual_seed(0)
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    accelerator = Accelerator()
    model = accelerator.prepare(BertForSequenceClassification(BertConfig(vocab_size=4, **sizes)))
    ids, mask, label = (torch.tensor([row]).to(accelerator.device) for row in ([1, 0], [1, 0], 1))
    print(model(ids, mask, labels=label).loss.item())
    """
    project.write("train.py", source)
    kind = "TPU" if is_older_than("accelerate", 1) else "XLA"
    config = f"distributed_type: {kind}\nmixed_precision: bf16\nnum_processes: 2\nuse_cpu: false\n"
    project.write("bf16.yaml", f"compute_environment: LOCAL_MACHINE\n{config}")
    shown = project.run("--accelerate-config", "bf16.yaml", "train.py", on=TWO_CHIPS).stdout
    assert float(shown.split()[-1]) == pytest.approx(0.69, abs=0.05)


@pytest.mark.image
def test_an_infinite_buffer_survives_the_broadcast(project):
    source = """
    import torch
    from accelerate import Accelerator
    model = torch.nn.Linear(2, 2)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    print(Accelerator().prepare(model).mask.tolist())
    """
    project.write("train.py", source)
    shown = project.run("--chips", 1, "--ranks", "all", "train.py", on=fake_host("v3-8")).stdout
    assert shown.count("[0.0, -inf]") == 2


def test_torch_xlas_cache_is_kept_only_where_it_is_read_again(project):
    source = """
    import torch, torch_xla.core.xla_model as xm
    print((torch.ones(2, device=xm.xla_device()) * 3).sum().item())
    """
    project.write("train.py", source)
    for _ in range(2):
        result = project.run("--engine", "xmp", "--chips", 1, "train.py", on=TWO_CHIPS)
    assert result.stdout == "6.0\n" and "deserialize" not in result.stderr


def test_a_variable_is_unset_until_the_script_sets_it(project):
    source = """
    import os, torch_xla.runtime as xr
    xr.global_ordinal()
    print(os.environ.get("PHASE"))
    os.environ["PHASE"] = "eval"
    """
    project.write("train.py", source)
    assert project.run("train.py", on=TWO_CHIPS).stdout == "None\n"


def test_a_save_that_is_under_way_gets_the_grace_that_was_asked_for(project):
    source = """
    import signal, time, torch_xla.core.xla_model as xm, torch_xla.runtime as xr
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    xm.rendezvous("both here")
    assert xr.global_ordinal() == 0
    with open("saved", "wb", 0) as file:
        for _ in range(40):
            file.write(b"x")
            time.sleep(0.1)
    """
    project.write("train.py", source)
    project.run("--grace", "1h", "train.py", on=TWO_CHIPS, status=1)
    assert (project / "saved").stat().st_size == 40


@needs.package("orbax")
@pytest.mark.parametrize("proxy", [None, "http://127.0.0.1:9"])
def test_orbax_saves_on_preemption_on_one_host(project, proxy):
    source = """
    import itertools, os, time, jax, orbax.checkpoint as ocp
    jax.distributed.initialize()
    options = ocp.CheckpointManagerOptions(save_interval_steps=10**9)
    with ocp.CheckpointManager(os.path.abspath("saved"), options=options) as manager:
        for step in itertools.count():
            manager.save(step, args=ocp.args.JsonSave({"step": step}))
            if manager.reached_preemption(step):
                break
            open(f"pid-{os.getpid()}", "w")
            time.sleep(0.05)
    print(step)
    """
    project.write("train.py", source)
    job = project.start("run", "train.py", env={"https_proxy": proxy})
    (started,) = wait_until(lambda: list(project.folder.glob("pid-*")))
    os.kill(int(started.name[4:]), signal.SIGTERM)
    last = int(project.finish(job).stdout)
    assert last and (project / f"saved/{last}").is_dir()


@needs.jax
def test_jax_gives_a_slow_host_time_to_end(project):
    source = """
    import jax
    state = jax._src.distributed.global_state
    stock = state.initialize
    def initialize(*args, **kwargs):
        print(kwargs["shutdown_timeout_seconds"])
        stock(*args, **kwargs)
    state.initialize = initialize
    jax.devices()
    """
    project.write("train.py", source)
    assert int(project.run("--simulate", "v4-16", "train.py").stdout.split()[0]) > 24 * 3600
