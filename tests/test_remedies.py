"""Settings that fail on XLA, from wherever they come, and the job that trains all the same."""

import json
import math
import shutil
import textwrap

import pytest

from rig import needs
from rig.project import CLASSIFY, TWO_CHIPS, fake_host, is_older_than

pytestmark = [pytest.mark.launch, needs.namespaces, needs.package("torch_xla")]

SHORT = ["--output_dir", "out", "--max_steps", "2", "--report_to", "none"]
FOR_A_GPU = {
    "output_dir": "out", "max_steps": 2, "report_to": "none", "fp16": True, "tf32": True,
    "torch_compile": True, "optim": "adamw_torch_fused", "gradient_checkpointing": True,
}  # fmt: skip
NOTES = (
    "fp16 is turned off",
    "tf32 is turned off",
    "torch.compile is turned off",
    "the optimizer runs unfused",
    "gradient checkpointing uses torch_xla",
)
WRAPPER = """
import importlib, sys
import torch_xla.distributed.xla_multiprocessing as xmp
if __name__ == "__main__":
    del sys.argv[0]
    xmp.spawn(importlib.import_module(sys.argv[0][:-3])._mp_fn, nprocs=8)
"""
TINY_LLAMA = """
import torch, transformers
transformers.set_seed(0)
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
"""


@pytest.fixture
def project(project):
    shutil.copy(CLASSIFY, project.folder)
    return project


def train(project, *words, **options):
    return project.run(*words, on=TWO_CHIPS, **options)


def assert_trained(project, ranks=2):
    first, *_ = reports = project.reports()
    assert len(reports) == ranks and first["trained"] and first["saved"]
    # That of a guess between two classes, and not that times the ranks.
    assert first["loss"] == pytest.approx(math.log(2), abs=0.02)
    return reports


@pytest.mark.image
def test_the_founding_command(project):
    args = [
        "--do_train",
        "--do_eval",
        "--torch_compile",
        "--fp16",
        "--auto_find_batch_size",
        *SHORT,
    ]
    host = fake_host("v3-8" if is_older_than("torch_xla", 2, 2) else "v5litepod-8")
    said = project.run("classify.py", *args, on=host).stderr
    for report in assert_trained(project, ranks=8):
        assert report["args"] == args and report["labels"] == [0, 1] * 25
    assert said.count("fp16 is turned off") == said.count("torch.compile is turned off") == 1
    assert "neither seeds" not in said and "different weights" not in said


@pytest.mark.parametrize(
    "words",
    [["classify.py", "a.yaml"], ["wrapper.py", "classify.py", "a.json"], ["in_code.py"]],
    ids=" ".join,
)
def test_a_setting_is_remedied_wherever_it_comes_from(project, words):
    renamed = {k.replace("gradient_", "activation_"): v for k, v in FOR_A_GPU.items()}
    project.write("a.json", json.dumps(FOR_A_GPU))
    project.write("a.yaml", "".join(f"{name}: {value}\n" for name, value in FOR_A_GPU.items()))
    project.write("in_code.py", f"from classify import *\nmain(TrainingArguments(**{renamed}))")
    project.write("wrapper.py", WRAPPER)
    said = train(project, *words).stderr
    assert [said.count(note) for note in NOTES] == [1] * len(NOTES)
    assert_trained(project)


def test_fix_args_alone_is_enough_and_without_either_the_job_is_warned_and_fails(project):
    words = ["--no-remedies", "classify.py", "--fp16", "--tf32=true", "--torch_compile", *SHORT]
    said = train(project, *words, status=1).stderr
    assert "warning: --fp16: TPUs do not train in fp16" in said and "turned off" not in said
    train(project, "--fix-args", *words)
    first = project.reports()[0]
    assert first["trained"] and first["args"] == [*SHORT, "--optim", "adamw_torch"]


@pytest.mark.image
def test_checkpointing_recomputes_behind_a_barrier_and_keeps_the_gradients(project):
    source = """
    import torch, torch_xla, torch_xla.core.xla_model as xm
    from torch.utils.checkpoint import checkpoint
    device = xm.xla_device()
    layer, calls = torch.nn.Linear(4, 4).to(device), []

    def block(inputs, *, scale):
        calls.append(1)
        return {"out": torch.nn.functional.dropout(layer(inputs[0]).tanh(), 0.5) * scale}

    def gradient(call):
        layer.zero_grad()
        xm.mark_step()
        xm.set_rng_state(1)
        # As under LoRA, no input needs a gradient.
        call([torch.ones(4, 4, device=device)], scale=torch.ones(4, device=device))["out"].sum().backward()
        program = torch_xla._XLAC._get_xla_tensors_hlo([layer.weight.grad])
        return layer.weight.grad.cpu(), "opt-barrier" in program

    plain, checkpointed = gradient(block), gradient(
        lambda *a, **k: checkpoint(block, *a, use_reentrant=False, **k)
    )
    assert plain[0].any() and plain[0].equal(checkpointed[0])
    print(len(calls), plain[1], checkpointed[1], xm.is_master_ordinal())
    """
    project.write("train.py", source)
    assert train(project, "--chips", 1, "train.py").stdout == "3 False True True\n"


@pytest.mark.image
def test_a_plain_loop_written_for_a_gpu(project):
    source = """
    import torch
    from accelerate import Accelerator
    torch.manual_seed(0)
    accelerator = Accelerator(mixed_precision="fp16", dynamo_backend="inductor")
    model = torch.nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.1, fused=True))
    compiled, losses = torch.compile(model), []
    for _ in range(3):
        optimizer.zero_grad()
        accelerator.backward(loss := compiled(torch.ones(2, device=accelerator.device)).square().sum())
        optimizer.step()
        losses.append(loss.item())
    assert len(accelerator.prepare(torch.utils.data.DataLoader(range(5))).dataset) == 5
    print(losses[-1] < losses[0], model.weight.dtype)
    """
    project.write("train.py", source)
    assert train(project, "train.py").stdout.endswith("True torch.float32\n")


@pytest.mark.image
def test_a_batch_that_does_not_fit_on_one_rank_is_halved_on_all(project):
    words = ["--env", "ROWS_THAT_FIT=4", "classify.py", "--auto_find_batch_size", *SHORT]
    assert "a batch of 8 does not fit" in train(project, *words).stderr
    assert [report["batch"] for report in assert_trained(project)] == [4, 4]


def test_a_restart_says_that_it_begins_again_and_its_advice_resumes(project):
    flags = ["--max-restarts", 1, "--env", "CRASH_AT=2"]
    words = ["classify.py", *SHORT, "--max_steps", 3, "--save_steps", 1]
    said = train(project, *flags, *words).stderr
    assert "Trainer begins again at step 0" in said
    assert project.reports()[0]["steps"] == [0, 1, 2]

    shutil.rmtree(project / "out")
    advice = said.partition("--on-restart '")[2].partition("'")[0]
    assert "Trainer resumes from" in train(project, "--on-restart", advice, *flags, *words).stderr
    # Rank 0 may have been stopped before it had saved the second step.
    assert project.reports()[0]["steps"] in ([2], [1, 2])


def test_a_model_that_divides_by_the_labels_on_all_ranks_keeps_its_loss(project):
    source = """
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(4))] * 32
    args = transformers.TrainingArguments("out", max_steps=1, gradient_checkpointing=True)
    print(transformers.Trainer(model, args, train_dataset=rows).train().training_loss)
    """
    project.write("train.py", TINY_LLAMA + textwrap.dedent(source))
    result = train(project, "train.py")
    assert float(result.stdout.split()[-1]) == pytest.approx(math.log(8), abs=0.1)
    assert "average_tokens_across_devices" not in result.stderr


@needs.package("trl")
def test_trl_and_peft_with_their_defaults(project):
    source = """
    import datasets, peft, tokenizers, trl
    words = tokenizers.models.WordLevel({"<end>": 0, "good": 1, "film": 2}, "<end>")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trl.SFTTrainer(
        model,
        trl.SFTConfig("out", max_steps=2),
        train_dataset=datasets.Dataset.from_dict({"text": ["good film"] * 32}),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>"),
        peft_config=peft.LoraConfig(),
    ).train()
    print([bool(weight.any()) for name, weight in model.named_parameters() if "v_proj.lora_B" in name])
    """
    project.write("train.py", TINY_LLAMA + textwrap.dedent(source))
    assert train(project, "train.py").stdout.endswith("[True]\n")  # It starts as zeros.


@needs.package("lightning")
def test_lightning_asks_for_eight_devices_and_mixed_precision(project):
    source = """
    import lightning, torch
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
        def training_step(self, batch):
            return self.layer(batch).square().mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
        def on_train_end(self):
            open(f"report-{self.global_rank}", "w").write(f"[{self.trainer.world_size}, {self.global_step}]")

    if __name__ == "__main__":
        trainer = lightning.Trainer(accelerator="tpu", devices=8, precision="16-mixed", max_steps=2)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(16, 2), batch_size=2))
    """
    project.write("train.py", source)
    said = project.run("train.py", on=fake_host("v5litepod-4")).stderr
    assert "devices=8 is taken for all 4" in said and project.reports() == [[4, 2]] * 4


def test_what_has_no_remedy_is_named_before_the_model_loads(project):
    source = """
    import os, transformers
    from accelerate import Accelerator
    Accelerator()
    transformers.AutoModel.from_pretrained("tiny", attn_implementation=os.environ["ATTENTION"])
    """
    project.write("train.py", source)
    project.write("tiny/config.json", '{"model_type": "llama"}')
    said = train(project, "--env", "ATTENTION=flash_attention_2", "train.py", status=1).stderr
    assert said.index("needs FlashAttention, which does not run") < said.index("Traceback")


@pytest.mark.parametrize("seed", ["", "torch.manual_seed(0)"])
def test_a_new_head_on_a_loaded_model_is_warned_of_only_if_it_differs(project, seed):
    source = f"""
    import torch, accelerate
    {seed}
    class Loaded(torch.nn.Linear):
        from_pretrained = classmethod(lambda cls: cls(2, 2))
    accelerate.Accelerator().prepare(Loaded.from_pretrained())
    """
    project.write("train.py", source)
    assert ("different weights" in train(project, "train.py").stderr) == (not seed)
