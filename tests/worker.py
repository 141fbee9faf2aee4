"""What the ranks of a test launch run: a list of [script, flags, fault] jobs, in one process group."""

import gc
import importlib
import json
import os
import re
import runpy
import signal
import sys
import time
import traceback
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from helpers import ROOT, Latents, with_diff
from torch.distributed.fsdp import fully_shard

import train_cogvideox_lora
import train_full_fsdp
import trainer
from benchmark import measure_peak
from common.checkpointing import atomic_folder, load_state, named_trainable, save_state
from common.optimizers import make_optimizer
from trainer import Script
from trainer.console import run_script
from trainer.data import batches, encoding
from trainer.distributed import process_group, rank, wait_for_rank_zero, world_size
from trainer.engine.fsdp import make_mesh
from trainer.errors import RunError, UserError


def at_call(owner, name, number, action):
    """On the last rank, pass the result of that call of a function through `action`."""
    real, calls = getattr(owner, name), []

    def wrapper(*args, **kwargs):
        result = real(*args, **kwargs)
        calls.append(None)
        return action(result) if len(calls) == number else result

    is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    return mock.patch.object(owner, name, wrapper) if is_last else nullcontext()


@contextmanager
def as_two_nodes():
    """Each rank is alone on its node, with a working folder of its own, and lists what it encodes beside that."""

    def write_entry(cache, key, tensors):
        with open(node.with_name("encoded.txt"), "a") as file:
            print(key, file=file)
        real(cache, key, tensors)

    real, node = encoding.write_entry, Path(sys.argv[1]).with_name(f"node{dist.get_rank()}")
    node.mkdir(exist_ok=True)
    with (
        chdir(node),
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="1", LOCAL_RANK="0"),
        mock.patch.object(encoding, "write_entry", write_entry),
    ):
        yield


@contextmanager
def refused_as_two_nodes():
    with as_two_nodes(), mock.patch("trainer.run.folder._SHARING_SECONDS", 0.2):
        try:
            yield
        except UserError as error:
            Path("refusal.txt").write_text(str(error))


@contextmanager
def losing_an_encoding():
    """The last rank cannot read its second batch. Each rank writes down the error that it ends with."""
    try:
        with at_call(batches, "batches_at", 2, lambda found: map(open, ["/no/such/encoding"])):
            yield
    except RunError as error:
        Path(sys.argv[1]).with_name(f"lost{dist.get_rank()}.txt").write_text(str(error))


def short_evals():
    """Evaluate each clip at one timestep. With all four, the eval is most of a short run."""
    return mock.patch("trainer.run.validation.QUANTILES", [0.375])


def drawn_in_turn(run):
    """The run with its batches drawn on this thread, since the profiler does not see another's memory."""
    return replace(run, draw=lambda feed, step: list(batches.batches_at(feed, step, rank(), world_size())))


@contextmanager
def measured(path):
    """Run a recipe, and add its measured peak in bytes to a file."""

    def train(run):
        mapped = sum(file.stat().st_size for file in run.base.folder.glob("transformer/*.safetensors"))
        mapped *= not dist.is_initialized()  # there accelerate copies the weights to "cpu:0", so they are measured
        peak = mapped + measure_peak(lambda: real(drawn_in_turn(run)), torch.device("cpu"))
        with open(path, "a") as file:
            print(peak, file=file)

    real = train_cogvideox_lora.train
    with (
        mock.patch.object(train_cogvideox_lora, "train", train),
        # DDP's first broadcast is freed on one of gloo's threads, where the profiler would not see it go.
        mock.patch("torch.nn.parallel.distributed._sync_module_states"),
    ):
        yield


def own_loader(flags):
    """Record what torch's global generator gives a loader of the script's own in each step."""

    def step_batches(run, step):
        with open(run.folder / f"draws{dist.get_rank()}.txt", "a") as file:
            print(torch.randint(2**40, ()).item(), file=file)
        return real(run, step)

    real = trainer.step_batches
    with mock.patch.object(trainer, "step_batches", step_batches):
        train_cogvideox_lora.main(flags)


def with_rows(flags):
    train_full_fsdp.main(
        flags, Script(train_full_fsdp.make_model, train_full_fsdp.step_loss, dataset=lambda args: Latents(100_000))
    )


def inject(script, fault):
    def send(number):
        return lambda result: os.kill(os.getpid(), number) or result

    match fault:
        case None:
            return nullcontext()
        case "nan":
            return at_call(script, "masked_mean", 2, lambda loss: loss * torch.nan)
        case "sigterm":
            return at_call(script, "masked_mean", 2, send(signal.SIGTERM))
        case "raise":
            return at_call(script, "masked_mean", 2, lambda found: 1 / 0)
        case "unreadable":
            return losing_an_encoding()
        case "two nodes":
            return as_two_nodes()
        case "measured":
            return measured(Path(sys.argv[1]).with_name(f"{script.__name__}.txt"))
        case "apart":
            return refused_as_two_nodes()
        case [target, number]:  # kill -9 after that call
            module, _, name = target.rpartition(".")
            return at_call(sys.modules[module], name, number, send(signal.SIGKILL))


def pipeline_parallel(folder):
    """Four stages interleaved on two ranks: two steps straight, against one, a save, a resume and one more."""
    from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B

    def build(seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()) for _ in range(4)]
        parts = {i: torch.nn.Sequential() for i in (dist.get_rank(), dist.get_rank() + 2)}
        for i, part in parts.items():
            part.add_module(str(i), layers[i])  # under its name in the whole model
        stages = [PipelineStage(part, i, 4, torch.device("cpu")) for i, part in parts.items()]
        schedule = ScheduleInterleaved1F1B(stages, 4, loss_fn=torch.nn.functional.mse_loss)
        return (
            torch.nn.Sequential(*layers),
            list(parts.values()),
            schedule,
            make_optimizer("adamw", parts.values(), 1e-2),
        )

    def step(schedule, optimizer):
        schedule.step(x) if dist.get_rank() == 0 else schedule.step(target=y)
        optimizer.step()
        optimizer.zero_grad()

    x, y = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    _, parts, schedule, optimizer = build(seed=0)
    step(schedule, optimizer)
    with atomic_folder(folder / "checkpoint-1", all_ranks=True) as partial:
        save_state(partial, 1, named_trainable(parts), optimizer, sharded=True)
    step(schedule, optimizer)

    _, resumed, schedule, optimizer = build(seed=1)
    load_state(folder / "checkpoint-1", named_trainable(resumed), optimizer)
    step(schedule, optimizer)

    whole = build(seed=0)[0]
    optimizer = torch.optim.AdamW(whole.parameters(), 1e-2, betas=(0.9, 0.95), weight_decay=1e-4)
    for _ in range(2):
        torch.nn.functional.mse_loss(whole(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    found = {"straight": named_trainable(parts), "resumed": named_trainable(resumed), "whole": named_trainable(whole)}
    torch.save(found, folder / f"rank{dist.get_rank()}.pt")


def manuals_loop(folder):
    """The toolbox page's loop on sharded weights: straight, and resumed. The second also leaves out `all_ranks`."""
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/reference.md").read_text(), re.S)[1]
    code = code.replace("torch.nn.Linear(4, 1)", "fully_shard(torch.nn.Linear(4, 4))")
    weights = {}
    for name, lengths in (("straight", [12]), ("resumed", [5, 12])):
        for steps in lengths:
            own = code.replace(", 200\n", f", {steps}\n").replace("runs/toolbox", str(folder / f"toolbox-{name}"))
            exec(own.replace(", all_ranks=True", "") if steps == 5 else own, names := {"fully_shard": fully_shard})
            dist.barrier()
        weights[name] = names["model"].weight.full_tensor().detach()
    torch.save(weights | {"first": names["first"]}, folder / f"toolbox{dist.get_rank()}.pt")


def with_state(flags):
    """Each rank keeps a running mean of its own losses, and a frozen sharded weight decays."""

    def make_model(setup):
        model = script.make_model(setup)
        model.register_buffer("average", torch.zeros(()))
        return model

    def step_loss(setup, model, batch):
        weight = model.transformer_blocks[0].norm1.linear.bias.data
        (weight.to_local() if setup.args.sharded else weight).mul_(0.9)
        loss = script.step_loss(setup, model, batch)["loss"]
        return loss * (1 + model.average.lerp_(loss.detach(), 0.5).item())

    script = train_full_fsdp if flags[0] == "fsdp" else train_cogvideox_lora
    script.main(flags[1:], Script(make_model, step_loss))


def with_a_diff(flags):
    title, loop, *flags = flags
    with_diff(title, loop == "fsdp").main(flags)


def with_kept_state(flags):
    """Each rank keeps a running mean of its own losses, and the model's last norm has an optimizer of its own."""

    def make_model(setup):
        model = script.make_model(setup)
        model.norm_final.requires_grad_(True)
        setup.keep("average", torch.zeros(()))
        return model

    def build_optimizer(run, params):
        own = {name: p for name, p in params.items() if name.startswith("norm_final")}
        run.setup.keep("optimizer", torch.optim.Adam(own.values(), lr=1e-2))
        return real(run, {name: p for name, p in params.items() if name not in own})

    def step_loss(setup, model, batch):
        loss = script.step_loss(setup, model, batch)["loss"]
        return loss * (1 + setup.kept["average"].lerp_(loss.detach(), 0.5).item())

    def after_update(setup, model, step):
        setup.kept["optimizer"].step()
        setup.kept["optimizer"].zero_grad()

    script, real = train_full_fsdp if flags[0] == "fsdp" else train_cogvideox_lora, trainer.build_optimizer
    with mock.patch.object(trainer, "build_optimizer", build_optimizer):
        script.main(flags[1:], Script(make_model, step_loss, after_update=after_update))


def group_timeouts(folder):
    groups = make_mesh(torch.device("cpu"), replicas=2, timeout=77).get_all_groups()
    seconds = [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups]
    (folder / "timeouts.json").write_text(json.dumps(seconds))


def slow_leader(folder):
    wait_for_rank_zero(lambda: time.sleep(1.5) or (folder / "work").write_text("done"))
    (folder / f"waited{dist.get_rank()}").write_text((folder / "work").read_text())


def minimal(flags):
    """It would make a process group of its own, and end it."""
    with (
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch.object(sys, "argv", ["train_minimal.py", *flags]),
    ):
        runpy.run_module("train_minimal")


def main():
    with process_group(torch.device("cpu"), timeout=120), short_evals():
        for name, flags, *fault in json.loads(Path(sys.argv[1]).read_text()):
            wholes = {"minimal": minimal, "own loader": own_loader, "rows": with_rows, "state": with_state}
            wholes |= {"diff": with_a_diff, "kept": with_kept_state}
            if whole := wholes.get(name):
                whole(flags)
                continue
            specials = {
                "pipeline": pipeline_parallel,
                "wait": slow_leader,
                "toolbox": manuals_loop,
                "timeouts": group_timeouts,
            }
            if special := specials.get(name):
                special(Path(flags))
                continue
            script = {"lora": train_cogvideox_lora, "fsdp": train_full_fsdp}.get(name) or importlib.import_module(name)
            gc.freeze()  # or each collection would walk all that has been imported
            with inject(script, fault[0] if fault else None):
                script.main(flags)


if __name__ == "__main__":
    try:
        run_script(main)
    except Exception:
        traceback.print_exc()  # of forked ranks, torchrun shows only one's, and not always the first's
        raise
