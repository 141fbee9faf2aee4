"""No run continues another project, loses a finished result or forgets a script's state, and no key or path leaks."""

import collections
import errno
import fcntl
import http.server
import json
import os
import random
import shutil
import threading
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ROOT, column, edited_script, identical, weights
from safetensors.torch import load_file

import export
import sample
import train_cogvideox_lora
import train_full_fsdp
import trainer
from common.checkpointing import checkpoint_step, list_checkpoints, read_checkpoint_info, read_weights
from tools.tiny import TINY_SHAPE, make_clips, make_tiny_model
from trainer import Script, UserError
from trainer.errors import without_secrets
from trainer.files.video import read_tags
from trainer.model.exports import export_header
from trainer.run.folder import claim_folder
from trainer.run.model_state import ModelState

LATEST = "--resume_from_checkpoint latest"
LORA = "pytorch_lora_weights.safetensors"
both = pytest.mark.parametrize("fsdp", [False, True])


def checkpoints(out):
    return [checkpoint_step(path) for path in list_checkpoints(out)]


def files_with(text, folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and str(text).encode() in path.read_bytes()]


def test_other_footage_does_not_continue_a_run_and_added_footage_does(train, clips, tmp_path):
    other = make_clips(tmp_path / "other", 3, TINY_SHAPE._replace(width=64))
    shutil.copy(clips / "videos/000.mp4", other / "videos")  # as a logo that opens both would be
    out = train(LATEST)
    first = weights(out)
    with pytest.raises(UserError, match="run on other data"):
        train(f"{LATEST} --data_root {other} --max_train_steps 3", out=out)
    assert identical(weights(out), first) and checkpoints(out) == [2]

    carried_on = train(f"--resume_from_checkpoint {out}/checkpoint-2 --data_root {other} --max_train_steps 3")
    train(f"{LATEST} --data_root {make_clips(tmp_path / 'more', 12)} --max_train_steps 3", out=out)
    assert column(out, "step") == column(carried_on, "step") == [1, 2, 3]


@both
def test_what_a_finished_schedule_produced_outlives_a_longer_run(fsdp, train):
    more = f"{LATEST} --use_ema --checkpointing_steps 1 --checkpoints_total_limit 1"
    out = train(more, fsdp=fsdp)
    finished = [weights(out / part) for part in ("", "ema")]
    for pause in (4, 6):
        train(f"{more} --max_train_steps 6 --stop_at_step {pause}", out=out, fsdp=fsdp)
    assert all(identical(weights(out / "replaced-1" / part), own) for part, own in zip(("", "ema"), finished))
    assert checkpoints(out) == [2, 5, 6] and not (out / "replaced-2").exists()


def test_a_ruinous_last_step_with_small_weights_leaves_the_checkpoint_before_it(train):
    more = "--checkpointing_steps 1 --checkpoints_total_limit 1 --max_train_steps 3"
    out = train(f"{more} --lr_scheduler piecewise_constant --lr_scheduler_args step_rules=1:2,100000")
    assert checkpoints(out) == [2, 3]
    assert max(weight.abs().max() for weight in weights(out / "checkpoint-2").values()) < 1


@both
@pytest.mark.parametrize("before", ["            was_stopped = after_step(", "            if was_stopped:"])
def test_a_break_ends_the_run_with_a_checkpoint_and_true_exports(before, fsdp, flags, train, tmp_path):
    path = ROOT / ("train_full_fsdp.py" if fsdp else "train_cogvideox_lora.py")
    script = edited_script(path, {before: f"            if done == 3:\n                break\n{before}"})
    out = tmp_path / "stopped"
    script.main(flags(out, f"--max_train_steps 1000 {'' if fsdp else '--rank 4'}"))
    assert checkpoints(out) == [3] and export_header(out)["step"] == "3"
    assert "for 3 steps" in (out / "README.md").read_text()
    assert identical(weights(out), weights(train("--max_train_steps 3", fsdp=fsdp)))


def test_the_checkpoint_at_a_break_outlives_a_run_that_goes_on(flags, train, tmp_path):
    before = "            if was_stopped:"
    edit = {before: f"            if done == 3:\n                break\n{before}"}
    more = "--checkpoints_total_limit 1 --checkpointing_steps 1 --resume_from_checkpoint latest"
    out = tmp_path / "out"
    edited_script(ROOT / "train_cogvideox_lora.py", edit).main(flags(out, f"--rank 4 --max_train_steps 6 {more}"))
    train(f"--max_train_steps 6 {more}", out=out)
    train(f"--max_train_steps 9 {more}", out=out)
    assert checkpoints(out) == [3, 6, 8, 9]


def test_what_the_eval_first_creates_does_not_reach_training():
    model = torch.nn.Linear(2, 2)
    model.count = 0
    with mock.patch("trainer.run.model_state.added_modules", return_value={}):
        state = ModelState(model)
    with state.left_unchanged():
        model.count, model.fresh = 5, 1
        model.register_buffer("lazy", torch.ones(1))
    assert (model.count, hasattr(model, "fresh"), hasattr(model, "lazy")) == (0, False, False)


def stateful(script, fails_at=None):
    """A script that changes a buffer, a counter, a frozen teacher and a stock weight, all of which its loss reads."""

    def make_model(setup):
        model = script.make_model(setup)
        model.register_buffer("average", torch.zeros(()))
        model.register_buffer("replaced", torch.ones(()), persistent=False)
        model.teacher = torch.nn.Linear(2, 2).requires_grad_(False)
        model.seen = []
        return model

    def step_loss(setup, model, batch):
        loss = script.step_loss(setup, model, batch)["loss"]
        model.average.lerp_(loss.detach(), 0.5)
        model.replaced = 1.5 * model.replaced
        model.seen.append(batch.step)
        if batch.step == fails_at:
            raise ZeroDivisionError
        if model.training:
            model.teacher.weight.data.mul_(0.9)
        return (
            loss * (1 + model.average + model.replaced + len(model.seen) + model.teacher.weight.square().sum()).item()
        )

    return Script(make_model, step_loss)


@both
def test_whatever_of_the_model_has_changed_comes_back_at_a_resume(fsdp, flags, tmp_path):
    script = train_full_fsdp if fsdp else train_cogvideox_lora

    def run(out, more="", **options):
        script.main(flags(tmp_path / out, f"--rank 4 --max_train_steps 4 {LATEST} {more}"), stateful(script, **options))
        return column(tmp_path / out, "loss"), weights(tmp_path / out)

    straight = run("straight")
    run("resumed", "--stop_at_step 1 --eval_steps 1 --eval_share 0")
    with pytest.raises(ZeroDivisionError):
        run("resumed", fails_at=2)
    resumed = run("resumed")
    assert resumed[0] == straight[0] and identical(resumed[1], straight[1])
    assert "model_state.pt" in read_checkpoint_info(tmp_path / "resumed/checkpoint-4")["files"]


class Tally:
    seen = 0


# Each is a way to count steps: what make_model runs, what step_loss runs, and the count.
COUNTERS = [
    ("m._seen = 0", "m._seen += 1", "m._seen"),
    ("m.scalar = np.float32(0)", "m.scalar += 1", "m.scalar.item()"),
    ("m.array = alias = np.zeros(2)", "alias += 1", "alias[0]"),
    ("m.queue = deque(maxlen=3)", "m.queue.append(np.float64(step))", "sum(m.queue)"),
    ("m.steps = set()", "m.steps.add((step, 'a'))", "len(m.steps)"),
    ("m.ordered = OrderedDict()", "m.ordered[step] = 1; m.ordered.move_to_end(0)", "list(m.ordered).index(0)"),
    ("m.counts = {'a': Counter()}", "m.counts['a']['b'] += 1", "m.counts['a'].total()"),
    ("m.lists = defaultdict(lambda: deque([0]))", "m.lists[step // 3].append(1)", "len(m.lists[0])"),
    ("m.nested = defaultdict(lambda: defaultdict(int))", "m.nested[0][step] += 1", "len(m.nested[0])"),
    ("block.seen = 0.0", "block.seen += 1", "block.seen"),
    ("", "block.ff.late = getattr(block.ff, 'late', 0) + 1", "block.ff.late"),
    ("block.attn1.processor.seen = 0", "block.attn1.processor.seen += 1", "block.attn1.processor.seen"),
    ("m.space = SimpleNamespace(seen=0)", "m.space.seen += 1", "m.space.seen"),
    ("m.tally = Tally()", "m.tally.seen += 1", "m.tally.seen"),
]


def counting(script, counters, counts):
    """A script that keeps these counters, and adds their values at each training step to `counts`."""
    names = {"np": np, "SimpleNamespace": SimpleNamespace, "Tally": Tally, "random": random, **vars(collections)}

    def make_model(setup):
        model = script.make_model(setup)
        names.update(m=model, block=model.transformer_blocks[0])
        for start, _, _ in counters:
            exec(start, names)
        return model

    def step_loss(setup, model, batch):
        names["step"] = batch.step
        for _, update, _ in counters:
            exec(update, names)
        if model.training:
            counts.append({count: eval(count, names) for _, _, count in counters})
        return script.step_loss(setup, model, batch)

    return Script(make_model, step_loss)


@both
def test_state_of_any_usual_kind_on_any_layer_comes_back_at_a_resume(fsdp, flags, tmp_path):
    script = train_full_fsdp if fsdp else train_cogvideox_lora
    more = f"--rank 4 --max_train_steps 4 {LATEST}"
    straight, resumed = [], []
    script.main(flags(tmp_path / "straight", more), counting(script, COUNTERS, straight))
    for last_step in (2, 4):
        script.main(flags(tmp_path / "out", f"{more} --stop_at_step {last_step}"), counting(script, COUNTERS, resumed))
    assert resumed == straight and len(straight) == 4


@pytest.mark.parametrize(
    "counter", [("m.kept = random.Random(0)", "m.kept.random()", "0"), ("m.kept = []", "m.kept.append(Tally())", "0")]
)
def test_state_that_no_checkpoint_can_hold_is_named(counter, flags, tmp_path, capsys):
    train_cogvideox_lora.main(flags(tmp_path, "--rank 4"), counting(train_cogvideox_lora, [counter], []))
    assert "cannot hold model.kept" in "".join(capsys.readouterr())


@pytest.mark.parametrize("more", ["", "--mixed_precision bf16 --base_precision int8 --validation_prompt a"])
@both
def test_a_stock_run_has_no_such_state(fsdp, more, train, capsys):
    if fsdp:
        more = more.replace("--base_precision int8", "")
    assert not list(train(f"--num_inference_steps 1 {more}", fsdp=fsdp).glob("*/model_state.pt"))
    assert "cannot hold" not in "".join(capsys.readouterr())


@pytest.fixture
def served(train):
    """The address of a folder that holds an adapter, and a page about it."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    folder = train("--max_train_steps 1")
    (folder / "blob").mkdir()
    (folder / "blob" / LORA).write_text("<!DOCTYPE html><html></html>")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", folder
        server.shutdown()


@pytest.mark.parametrize("form", ["{}?token=SECRET", "{}?download=true&X-Amz-Signature=SECRET", "me:SECRET@{}"])
def test_a_key_in_an_adapters_url_goes_nowhere(form, served, train, tmp_path, capsys):
    url = "http://" + form.format(f"{served[0]}/{LORA}")
    out = train(f"--init_lora {url} --id_token '' --max_train_steps 1")
    train(f"--init_lora {url} {LATEST}", out=out)
    with pytest.raises(UserError, match="404") as refusal:
        train(f"--init_lora {url.replace(LORA, 'missing')}")
    assert "SECRET" not in "".join([*capsys.readouterr(), str(refusal.value)])
    assert not files_with("SECRET", out) and "config.yaml" in files_with(served[0], out)


def test_a_page_in_place_of_an_adapter_is_named(served, train):
    with pytest.raises(UserError, match="is a web page.*/resolve/"):
        train(f"--init_lora http://{served[0]}/blob/{LORA}")
    with pytest.raises(UserError, match="is a web page"):
        train(f"--init_lora {served[1]}/blob")


def test_finished_videos_are_known_by_the_content_of_their_weights(served, model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(served[1] / LORA, "copy.safetensors")
    line = f"--pretrained_model_name_or_path {model()} --prompt a --seed 1 2 --num_inference_steps 1 --output samples"
    url = f"http://{served[0]}/{LORA}"
    for lora, made in [(url, 2), (url, 0), ("copy.safetensors", 0), (served[1], 0), (f"{url} --lora_scale 2", 2)]:
        capsys.readouterr()
        sample.main(f"{line} --lora {lora}".split())
        assert capsys.readouterr().out.count("wrote") == made


@pytest.mark.parametrize("root", ["samples", "."])
def test_sampled_videos_serve_as_regularisation_clips(root, train, model, tmp_path, capsys):
    line = f"--pretrained_model_name_or_path {model()} --prompt a --seed 1 2 --num_inference_steps 1"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        sample.main(f"{line} --output class/samples".split())
    train(f"--class_data_dir {tmp_path}/class/{root} --class_prompt a")
    assert "2 for regularisation" in capsys.readouterr().out


def test_no_file_that_is_passed_on_names_a_local_path_and_each_finds_its_base(train, model, tmp_path, monkeypatch):
    out = train("--use_ema --lora_formats peft kohya")
    monkeypatch.chdir(tmp_path)
    export.main(["--checkpoint", out / "checkpoint-2", "--output_dir", "public/exported"])
    export.main(["--lora", "public/exported", "--merge", "--output_dir", "public/merged"])
    export.main(["--lora", "public/exported", "--single_file", "--output_dir", "public/single"])
    shutil.copy(out / LORA, "public/renamed.safetensors")
    shutil.copy(out / "README.md", "public")
    for name, source in (("lora", "renamed.safetensors"), ("transformer", "merged")):
        line = f"--{name} {tmp_path}/public/{source} --prompt a --num_inference_steps 1 --output public/{name}.mp4"
        sample.main(line.split())
        assert read_tags(tmp_path / f"public/{name}.mp4")["model"] == model().name
    assert not files_with(tmp_path.parent, tmp_path / "public")


@pytest.mark.parametrize("strength, dtype", [(0.01, torch.float32), (100, torch.bfloat16)])
def test_a_merge_that_would_round_away_takes_a_wider_type(strength, dtype, train, tmp_path):
    import diffusers

    base = make_tiny_model(tmp_path / "base", "5b")
    model = diffusers.CogVideoXTransformer3DModel.from_pretrained(base / "transformer")
    model.to(torch.bfloat16).save_pretrained(base / "transformer")
    out = train(f"--pretrained_model_name_or_path {base}")
    export.main(["--lora", out, "--lora_scale", strength, "--merge", "--output_dir", tmp_path / "merged"])
    merged, layer = read_weights(tmp_path / "merged/transformer"), "transformer_blocks.0.attn1.to_v"
    down, up = (load_file(out / LORA)[f"transformer.{layer}.lora_{name}.weight"] for name in "AB")
    change = merged[f"{layer}.weight"].float() - model.state_dict()[f"{layer}.weight"].float()
    assert merged[f"{layer}.weight"].dtype == dtype
    assert (change - strength * up @ down).norm() < 0.1 * change.norm()
    if dtype == torch.float32:  # and so does a short fine-tune
        tuned = train(f"--pretrained_model_name_or_path {base} --learning_rate 1e-5", fsdp=True)
        assert {weight.dtype for weight in weights(tuned).values()} == {torch.float32}


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_file_system_without_locks_is_trained_on(number, train, monkeypatch, capsys):
    def flock(*args):
        raise OSError(number, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert checkpoints(train()) == [2] and "has no locks" in capsys.readouterr().err


def test_a_refusal_names_the_locks_file(train, tmp_path):
    with claim_folder(tmp_path / "out"), pytest.raises(UserError, match="delete its lock .*out/.lock"):
        train(out=tmp_path / "out")


def test_a_mount_that_cannot_rename_folders_is_refused_first(train, tmp_path, monkeypatch, no_weights):
    def replace(source, target):
        if os.path.isdir(source):
            raise OSError(errno.ENOSYS, "Function not implemented")
        os.rename(source, target)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr("common.checkpointing._RETRY_SECONDS", ())
    with pytest.raises(UserError, match="cannot rename folders"):
        train(out=tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_the_eval_alone_takes_the_runs_size_and_its_averaged_weights(train, model, clips, shared_cache, capsys):
    out = train("--width 32 --use_ema --ema_decay 0.5 --eval_steps 2 --learning_rate 1e-2")
    line = f"--init_lora {out} --data_root {clips} --latent_cache_dir {shared_cache} --max_train_steps 0"
    for more, name in (("", "eval_loss"), ("--use_ema", "eval_loss_ema")):
        train_cogvideox_lora.main(f"{line} {more}".split())
        assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(column(out, name)[0], abs=2e-5)


def test_the_helpers_defaults_are_the_runs(flags, tmp_path):
    def step_loss(setup, model, batch):
        inputs, _ = trainer.make_inputs(setup.base, batch, setup.device, setup.dtype)
        torch.testing.assert_close(inputs["hidden_states"][:, :1, 16:], 0.25 * batch.image)
        pipeline = trainer.make_pipeline(setup.base, model, None, setup.device)
        assert pipeline.vae_scaling_factor_image == 0.25
        with mock.patch.object(type(pipeline), "__call__") as call:
            trainer.generate_latents(pipeline, TINY_SHAPE, batch.text, batch.text, None, 0)
        assert (call.call_args.kwargs["num_inference_steps"], call.call_args.kwargs["guidance_scale"]) == (3, 2)
        return train_cogvideox_lora.step_loss(setup, model, batch)

    more = "--rank 4 --image_latent_scale 0.25 --num_inference_steps 3 --guidance_scale 2 --max_train_steps 1"
    train_cogvideox_lora.main(flags(tmp_path, more, "5b-I2V"), Script(train_cogvideox_lora.make_model, step_loss))
    assert checkpoints(tmp_path) == [1]


@pytest.mark.parametrize("url", ["https://h.org?user=a@b.org&token=KEY", "https://me:K?EY@h.org", "https://KEY@h.org"])
def test_a_key_is_dropped_wherever_a_url_has_an_at_sign(url):
    assert without_secrets(url).rstrip("?.") == "https://h.org"


def test_videos_are_made_again_when_a_local_models_scheduler_has_changed(model, tmp_path, capsys):
    base = shutil.copytree(model(), tmp_path / "base")
    line = f"--pretrained_model_name_or_path {base} --prompt a --seed 1 2 --num_inference_steps 1 --output {tmp_path}/v"
    words = f"{line} --height 32 --width 48 --num_frames 9".split()
    sample.main(words)
    config = base / "scheduler/scheduler_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"snr_shift_scale": 2.0}))
    sample.main(words)
    assert capsys.readouterr().out.count("wrote ") == 4
