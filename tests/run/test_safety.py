"""Nothing in a stored file runs, and a checkpoint that is listed can be resumed."""

import collections
import io
import json
import os
import pickle
import re
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import ROOT, edited_script, identical, weights
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import MetadataIndex

import export
from common import checkpointing
from trainer.errors import UserError
from trainer.files import weights as weight_files

TEXT_LENGTH = 32


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def plant_code(checkpoint, ending, mark):
    """Turn an entry of a sharded checkpoint into bytes that would create `mark`, with checksums to match."""
    shards = checkpoint / "shards"
    index = pickle.loads((shards / ".metadata").read_bytes())
    key = next(name for name in index.state_dict_metadata if re.fullmatch(ending, name))
    entry, payload = dcp.BytesStorageMetadata(), io.BytesIO()
    entry.size = index.state_dict_metadata[key].size
    torch.save(Touch(mark), payload)
    (shards / "planted").write_bytes(payload.getvalue())
    place = type(next(iter(index.storage_data.values())))("planted", 0, len(payload.getvalue()))
    index.state_dict_metadata[key], index.storage_data[MetadataIndex(key)] = entry, place
    (shards / ".metadata").write_bytes(pickle.dumps(index))
    info = json.loads((checkpoint / "checkpoint.json").read_text())
    info["files"]["shards/.metadata"] = checkpointing._file_checksum(shards / ".metadata")
    (checkpoint / "checkpoint.json").write_text(json.dumps(info | {"checksum": checkpointing._record_checksum(info)}))


@pytest.mark.parametrize("key", [r"weights\..*", r"optimizer\..*\.step"])
def test_bytes_in_a_sharded_checkpoint_never_run(key, train, tmp_path):
    out = train("--rank 4", fsdp=True)
    plant_code(out / "checkpoint-2", key, tmp_path / "ran")
    if "weights" in key:
        with pytest.raises(UserError, match="damaged"):
            export.main(["--checkpoint", out / "checkpoint-2", "--output_dir", tmp_path / "exported"])
    with pytest.raises(UserError, match="damaged"):
        train("--rank 4 --max_train_steps 3 --resume_from_checkpoint latest", out=out, fsdp=True)
    assert not (tmp_path / "ran").exists()


class Slowing(torch.optim.Optimizer):
    """Steps that shrink as a count rises. The count is a tensor in the group, made at the first step."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "is_set_up": False})

    def count(self, group):
        if not group["is_set_up"]:
            group |= {"is_set_up": True, "steps": torch.tensor(0)}
        group["steps"] += 1
        return group["steps"].item()

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            rate = group["lr"] / self.count(group)
            for p in filter(lambda p: p.grad is not None, group["params"]):
                p -= rate * p.grad.sign()


class CountsInState(Slowing):
    def count(self, group):
        self.state["k"] = self.state.get("k", torch.tensor([0])) + 1
        return self.state["k"].item()


class CountsInList(Slowing):
    def count(self, group):
        group.setdefault("history", []).append(1)
        return len(group["history"])


class CountsInStateDict(Slowing):
    steps = 0

    def count(self, group):
        self.steps += 1
        return self.steps

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps = state["steps"]


class CountsInDeque(Slowing):
    def count(self, group):
        group.setdefault("history", collections.deque()).append(1)
        return len(group["history"])


@pytest.mark.parametrize("name", ["Slowing", "CountsInState", "CountsInList", "CountsInStateDict"])
def test_an_optimizer_resumes_exactly_wherever_it_keeps_its_count(name, train):
    more = f"--optimizer {__name__}.{name} --max_train_steps 4 --checkpointing_steps 2"
    straight = train(more)
    assert identical(weights(train(f"{more} --resume_from_checkpoint {straight}/checkpoint-2")), weights(straight))


@pytest.mark.parametrize("make", [Slowing, CountsInState, lambda p, lr: torch.optim.SGD(p, lr, momentum=0.9)])
@pytest.mark.filterwarnings("ignore")
def test_the_toolbox_resumes_them_from_shards_too(make, tmp_path):
    def run(steps, resume=False):
        params = {"w": torch.nn.Parameter(torch.ones(3))}
        optimizer = make(params.values(), 0.1)
        first = checkpointing.load_state(tmp_path, params, optimizer) if resume else 0
        for _ in range(first, steps):
            params["w"].grad = params["w"].detach().clone()
            optimizer.step()
        return params, optimizer

    checkpointing.save_state(tmp_path, 2, *run(2), sharded=True)
    assert identical(run(4, resume=True)[0], run(4)[0])


def test_an_optimizer_whose_state_could_not_be_read_again_is_refused_first(train, no_weights):
    with pytest.raises(UserError, match="could not be resumed.*deque"):
        train(f"--optimizer {__name__}.CountsInDeque")


def test_a_signal_during_the_eval_saves_before_anything_else(flags, tmp_path):
    calls = []

    def note(model, batch):
        if type(torch.zeros(1)) is torch.Tensor:  # not for the planner
            calls.append("step" if model.training else "eval")
        if calls[-2:] == ["step", "eval"]:
            os.kill(os.getpid(), signal.SIGTERM)

    script = edited_script(
        ROOT / "train_cogvideox_lora.py", {"    prediction = ": "    note(model, batch)\n    prediction = "}
    )
    script.note = note
    more = (
        "--rank 4 --max_train_steps 9 --eval_steps 1 --validation_prompt a --validation_steps 1 --num_inference_steps 1"
    )
    script.main(flags(tmp_path, more))
    assert calls[calls.index("step") :] == ["step", "eval"]
    assert checkpointing.list_checkpoints(tmp_path) == [tmp_path / "checkpoint-1"]
    assert not list(tmp_path.glob("samples/step-000001*"))


def test_every_documented_launch_gives_a_stopped_run_time_to_save():
    pages = [*ROOT.glob("docs/*.md"), *ROOT.glob("examples/*"), *ROOT.glob("recipes/*.py"), ROOT / "train_full_fsdp.py"]
    for page in [ROOT / "README.md", *pages]:
        for line in re.findall(r"^(?!srun).*torchrun --n.*", page.read_text(), re.M):
            assert "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in line, page


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it reads Linux's list of mappings")
def test_weights_take_about_their_own_size_of_address_space(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "_MAPPED_BYTES", 2**17)
    tensors = {f"w{index}": torch.randn(2**14 + index).to(torch.bfloat16) for index in range(100)}
    save_file(tensors | {"empty": torch.zeros(0, 2)}, path := tmp_path / "model.safetensors")
    mapped = weight_files.mapped_weights(tmp_path)
    assert identical(mapped, tensors | {"empty": torch.zeros(0, 2)})
    spans = [
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line
    ]
    assert sum(int(end, 16) - int(start, 16) for start, end in spans) < 2 * path.stat().st_size
