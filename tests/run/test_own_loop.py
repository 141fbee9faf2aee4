"""A script that owns its loop, its state and its scores: against a straight run, one process and a closed form."""

import csv
import json
import os
import signal
import weakref
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, Latents, column, edited_script, error, identical, launch, weights, with_diff

import train_cogvideox_lora as stock
import trainer
from tools.tiny import make_clips
from trainer import Script, UserError
from trainer.files.video import read_frames

pytestmark = pytest.mark.usefixtures("short_evals")
LOOPS = ("lora", "fsdp")
COMMON = "--rank 4 --max_train_steps 3 --checkpointing_steps 1 --eval_steps 3 --epsilon 1e-5"
DIFFS = {
    "Stopping": "--max_train_steps 9 --eval_steps 1 --learning_rate 1e-30",  # so low that no eval beats the base's
    "A teacher": "--learning_rate 2e-2",
    "A discriminator": "",
    "Scoring": "--num_inference_steps 2 --eval_share 0.5 --max_train_steps 2",
}
NUMBERS = {"Stopping": [], "A teacher": ["gap"], "A discriminator": ["critic_loss"], "Scoring": ["eval_variety"]}


def checkpoints(out):
    return sorted(int(path.name.split("-")[1]) for path in out.glob("checkpoint-*"))


@pytest.fixture
def run(flags, tmp_path):
    def run(name, more="", module=stock, **functions):
        script = replace(Script(stock.make_model, stock.step_loss), **functions)
        module.main(flags(tmp_path / name, f"--rank 4 {more}"), script)
        return tmp_path / name

    return run


# ---- The manual's diffs ----


@pytest.fixture(scope="module")
def two_ranks(flags, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("ranks"), []
    for loop in LOOPS:
        for name, more in [*DIFFS.items(), ("kept", "")]:
            out = folder / f"{name.split()[-1]}-{loop}"
            start = ["kept", [loop]] if name == "kept" else ["diff", [name, loop]]
            for target, resume in ((out, ""), (f"{out}-resumed", f"--resume_from_checkpoint {out}/checkpoint-1")):
                jobs.append([start[0], start[1] + flags(target, f"{COMMON} {more} {resume}")])
    result = launch(2, jobs, folder)
    assert result.returncode == 0, result.stderr[-5000:]
    return folder


@pytest.mark.parametrize("name", DIFFS)
def test_a_diff_resumes_exactly_and_two_ranks_give_one_process(name, two_ranks, flags, tmp_path):
    with_diff(name, False).main(flags(tmp_path, f"{COMMON} {DIFFS[name]} --train_batch_size 2"))
    assert checkpoints(tmp_path)[-1] == (2 if name == "Scoring" else 3)
    for loop in LOOPS:
        out = two_ranks / f"{name.split()[-1]}-{loop}"
        resumed = out.with_name(f"{out.name}-resumed")
        assert identical(weights(resumed), weights(out)) and checkpoints(resumed)[-1] == checkpoints(tmp_path)[-1]
        for number in ("loss", "eval_loss", *NUMBERS[name]):
            assert column(resumed, number) == column(out, number)
            assert column(out, number) == pytest.approx(column(tmp_path, number), rel=5e-3, abs=1e-7)
        assert error(weights(out), weights(tmp_path)) < 5e-3
    assert all(column(tmp_path, number)[-1] > 0 for number in NUMBERS[name])


@pytest.mark.parametrize("loop", LOOPS)
def test_each_rank_gets_its_own_kept_values_back_and_a_kept_optimizer_may_step_the_model(loop, two_ranks):
    out = two_ranks / f"kept-{loop}"
    assert (out / "checkpoint-1/kept-1.pt").exists() and not list(two_ranks.glob("discr*/checkpoint-1/kept-1.pt"))
    assert column(two_ranks / f"kept-{loop}-resumed", "loss") == column(out, "loss")
    assert identical(weights(two_ranks / f"kept-{loop}-resumed"), weights(out))


def test_the_critic_learns_alike_with_accumulation_and_under_fp16s_loss_scale(flags, tmp_path, monkeypatch):
    losses = {}
    script = with_diff("A discriminator", False)
    # Adam would hide a wrong scale.
    monkeypatch.setattr(script.torch.optim, "AdamW", lambda params, lr: torch.optim.SGD(params, 0.5))
    for more in (
        "--train_batch_size 2",
        "--gradient_accumulation_steps 2",
        "--train_batch_size 2 --mixed_precision fp16",
    ):
        out = tmp_path / str(len(losses))
        script.main(flags(out, f"--rank 4 --optimizer muon --max_train_steps 3 {more}"))
        losses[more] = column(out, "critic_loss")
    first, *others = losses.values()
    assert first[-1] < 0.95 * first[0] and all(other == pytest.approx(first, rel=1e-2) for other in others)


# ---- The loop ----


def test_a_stopped_run_stays_stopped_and_has_a_checkpoint_for_each_eval(flags, tmp_path, capsys):
    line = flags(tmp_path, f"{COMMON} {DIFFS['Stopping']} --resume_from_checkpoint latest --checkpointing_steps 9")
    with_diff("Stopping", False).main(line)
    first = weights(tmp_path)
    with_diff("Stopping", False).main(line)
    assert column(tmp_path, "step") == [1, 2, 3] and identical(weights(tmp_path), first)
    assert checkpoints(tmp_path) == [1, 2, 3] and "ended the run early" in (tmp_path / "report.html").read_text()
    assert capsys.readouterr().out.endswith("the script has ended the run after step 3 of 9\n")


def test_the_script_says_what_follows_each_step(run):
    call = "after_step(done, evaluate=done == 3, save=done == 1, sample=done == 2)"
    script = edited_script(
        ROOT / "train_cogvideox_lora.py", {"after_step(done, evaluate=evaluate, save=save, sample=sample)": call}
    )
    out = run(
        "own", "--max_train_steps 4 --checkpointing_steps 2 --validation_prompt a --num_inference_steps 1", script
    )
    assert checkpoints(out) == [1, 4] and len(column(out, "eval_loss")) == 1
    assert sorted(path.name[:11] for path in out.glob("samples/*")) == ["step-000000", "step-000002"]


@pytest.mark.parametrize("stop", [0, 1, 2])
def test_history_has_step_0_and_an_eval_that_a_signal_cut_short(stop, run):
    def step_loss(setup, model, batch):
        calls.append(torch.is_grad_enabled())
        if interrupts and sum(calls) == stop and not calls[-1]:  # in the eval after that step
            os.kill(os.getpid(), signal.SIGTERM)
        return stock.step_loss(setup, model, batch)

    edit = {"    trainer.finish(": "    seen.append(trainer.history(run, 'eval_loss'))\n    trainer.finish("}
    script = edited_script(ROOT / "train_cogvideox_lora.py", edit)
    script.seen, calls = [], []
    for name, interrupts in (("straight", False), ("stopped", True), ("stopped", False)):
        calls.clear()
        out = run(name, "--eval_steps 1 --resume_from_checkpoint latest", script, step_loss=step_loss)
        assert max(checkpoints(out), default=0) == (stop if interrupts else 2)
    baseline = json.loads((out / "baseline.json").read_text())["eval_loss"]
    assert script.seen == [dict(enumerate([baseline, *column(out, "eval_loss")]))] * 2 and len(script.seen[0]) == 3


# ---- State ----


def keeping(fails_at=None, is_nan_at=None, updates=None):
    """Functions whose loss depends on kept state, which the loss itself and `after_update` both change."""

    def make_model(setup):
        setup.keep("counts", {"calls": 0, "mean": torch.zeros((), dtype=torch.float64)})
        return stock.make_model(setup)

    def step_loss(setup, model, batch):
        counts = setup.kept["counts"]
        loss = stock.step_loss(setup, model, batch)["loss"]
        counts["calls"] += 1
        counts["mean"].lerp_(loss.detach().double(), 0.5)
        if torch.is_grad_enabled() and batch.step == fails_at:
            raise ZeroDivisionError
        late = setup.kept["late"] if "late" in setup.kept else setup.keep("late", torch.ones(()))
        loss = loss * (counts["calls"] + counts["mean"].item()) * late.item()
        return loss * torch.nan if batch.step == is_nan_at else loss

    def after_update(setup, model, step):
        setup.kept["late"].mul_(0.5)
        if updates is not None:
            updates.append(step)

    return {"make_model": make_model, "step_loss": step_loss, "after_update": after_update}


def test_kept_state_is_exact_after_an_error_in_mid_step_and_an_eval_leaves_it_alone(run):
    more = "--max_train_steps 4 --resume_from_checkpoint latest"
    straight = run("straight", more, **keeping())
    with pytest.raises(ZeroDivisionError):
        run("failed", f"{more} --eval_steps 1", **keeping(fails_at=2))
    failed = run("failed", f"{more} --eval_steps 1", **keeping())
    assert column(failed, "loss") == column(straight, "loss") and identical(weights(failed), weights(straight))
    assert not (straight / "extra_weights.safetensors").exists()


def test_a_kept_dicts_list_is_refilled_and_its_tensor_may_grow(run):
    def make_model(setup):
        lists.append([])
        setup.keep("seen", {"list": lists[-1], "tensor": torch.zeros(0)})
        return stock.make_model(setup)

    def after_update(setup, model, step):
        lists[-1].append(step)
        setup.kept["seen"]["tensor"] = torch.cat([setup.kept["seen"]["tensor"], torch.ones(1)])
        sizes.append(len(setup.kept["seen"]["tensor"]))

    lists, sizes = [], []
    for steps in (2, 3):
        more = f"--max_train_steps {steps} --eval_steps 1 --resume_from_checkpoint latest"
        run("out", more, make_model=make_model, after_update=after_update)
    assert lists[-1] == [0, 1, 2] and sizes == [1, 2, 3]


def test_a_parameter_that_is_updated_by_hand_gets_its_true_gradient_in_fp16_and_after_a_skipped_step(run):
    def make_model(setup):
        setup.keep("gain", torch.ones((), requires_grad=True))
        return stock.make_model(setup)

    def step_loss(setup, model, batch):
        factor = torch.nan if batch.step == 0 else 3.0
        return stock.step_loss(setup, model, batch)["loss"] + factor * setup.kept["gain"]

    def after_update(setup, model, step):
        gradients.append(setup.kept["gain"].grad.item())

    gradients = []
    run("out", "--mixed_precision fp16", make_model=make_model, step_loss=step_loss, after_update=after_update)
    assert gradients == [3]


def test_the_old_model_is_gone_before_a_retry_makes_a_new_one(run):
    def make_model(setup):
        assert all(model() is None for model in models)
        model = stock.make_model(setup)
        if not setup.base.weightless:
            models.append(weakref.ref(model.transformer_blocks[0]))
        return model

    def step_loss(setup, model, batch):
        if len(models) == 1 and batch.step == 1:
            raise torch.OutOfMemoryError
        return stock.step_loss(setup, model, batch)

    models = []
    out = run("out", "--height 256 --width 256 --memory_budget 1", make_model=make_model, step_loss=step_loss)
    assert len(models) == 2 and column(out, "step") == [1, 2]


def test_after_update_follows_only_applied_updates(run):
    updates = []
    run("out", "--max_train_steps 3", **keeping(is_nan_at=1, updates=updates))
    assert updates == [0, 2]


@pytest.mark.parametrize(("thing", "message"), [(3, "in place"), ({"file": object()}, "cannot save")])
def test_what_cannot_be_kept_is_refused_before_any_step(thing, message, run):
    with pytest.raises(UserError, match=message):
        run("out", make_model=lambda setup: setup.keep("thing", thing))


def test_a_kept_thing_of_another_shape_is_refused_at_a_resume(run):
    def sized(size):
        return lambda setup: (setup.keep("table", torch.zeros(size)), stock.make_model(setup))[1]

    run("out", "--stop_at_step 1", make_model=sized(1))
    with pytest.raises(UserError, match="saved state of table does not fit"):
        run("out", "--resume_from_checkpoint latest", make_model=sized(2))


def test_extra_gib_is_in_the_plan(run):
    plans = [
        json.loads((run("out", "--dry_run", extra_gib=gib) / "plan.json").read_text())
        for gib in (0, 2, lambda setup: 3)
    ]
    assert [plan["peak_gib"] - plans[0]["peak_gib"] for plan in plans] == pytest.approx([0, 2, 3])


# ---- Scores ----


def size_of_adapter(setup, model, batch):
    torch.rand(3)  # which must not change what training draws
    size = sum(p.abs().sum() for name, p in model.named_parameters() if "lora_B" in name)
    brightness = batch.extras["pixels"].float().mean()
    return {"size": size, "brightness": brightness, "clip": batch.extras["pixels"]}


SCORING = {"score": size_of_adapter, "clip_extras": lambda args: {"pixels": trainer.pixels()}}


def test_scores_are_of_the_averaged_weights_pick_the_best_and_change_nothing(run, capsys):
    more = "--max_train_steps 5 --checkpointing_steps 1 --eval_share 0.4 --use_ema --ema_decay 0.5"
    out = run("scored", f"{more} --checkpoints_total_limit 1 --best_by size:min", **SCORING)
    assert identical(weights(out), weights(run("plain", more)))
    averaged = sum(tensor.abs().sum() for name, tensor in weights(out / "ema").items() if "lora_B" in name)
    assert column(out, "eval_size")[-1] == pytest.approx(averaged.item(), rel=1e-5)
    assert checkpoints(out) == [1, 4, 5] and "checkpoint-1 is the best checkpoint" in capsys.readouterr().out
    highest = run("highest", f"{more} --checkpoints_total_limit 1 --best_by size:max", **SCORING)
    report = (highest / "report.html").read_text()
    assert checkpoints(highest) == [4, 5] and "best checkpoint is checkpoint-5" in report
    assert "worse than the base" not in report and "Higher is better" in report
    assert "<b>eval_size</b>" in report and report.count("<video") == 2 * 6


def test_hints_for_a_float_video_a_name_without_its_prefix_and_a_best_step_that_was_not_saved(run, capsys):
    def score(setup, model, batch):
        return size_of_adapter(setup, model, batch) | {"clip": batch.extras["pixels"].float()}

    edit = {"    trainer.finish(": "    assert not trainer.history(run, 'size')\n    trainer.finish("}
    script = edited_script(ROOT / "train_cogvideox_lora.py", edit)
    functions = SCORING | {"score": score, "summarize": lambda rows: {"size": rows[0]["size"] or 1e9}}
    out = run("out", "--eval_steps 1 --best_by size:min", script, **functions)
    said = capsys.readouterr().err
    assert "use to_uint8" in said and "is named eval_size" in said
    assert "Step 1 did better" in (out / "report.html").read_text()


def test_pixels_are_the_frames_that_the_latents_were_encoded_from(run, tmp_path):
    def step_loss(setup, model, batch):
        vae = trainer.load_vae(setup.base, setup.device, setup.dtype, tiling=True)
        assert (trainer.encode_pixels(vae, batch.extras["pixels"]) - batch.latents).abs().max() < 0.05
        seen.add((batch.samples[0].flip, batch.samples[0].crop))
        return stock.step_loss(setup, model, batch)

    seen, wide = set(), make_clips(tmp_path / "wide", 1, trainer.model.cogvideox.Shape(9, 32, 96))
    more = f"--data_root {wide} --random_flip --video_reshape_mode random --max_train_steps 6"
    run("out", more, step_loss=step_loss, clip_extras=SCORING["clip_extras"])
    assert len(seen) > 2 and {flip for flip, _ in seen} == {False, True}


def test_the_scores_file_has_each_clip_and_the_whole_set_for_each_weights(run, clips, tmp_path):
    def summarize(rows):
        return {"darkest": min(row["brightness"] for row in rows), "size": rows[0]["size"]}

    out, table = run("out", "--checkpointing_steps 1"), tmp_path / "new/scores.csv"
    for start in ("", f"--init_lora {out}/checkpoint-1", f"--init_lora {out}/checkpoint-2"):
        more = f"--max_train_steps 0 --eval_data_root {clips} --scores_file {table} {start}"
        run("out", more, summarize=summarize, **SCORING)
    rows = list(csv.DictReader(table.open()))
    assert [row["weights"] for row in rows[::5]] == ["base", f"{out}/checkpoint-1", f"{out}/checkpoint-2"]
    truths = [read_frames(clips / row["clip"], range(9), (32, 48)).float().mean().item() for row in rows]
    assert [float(row["brightness"]) for row in rows] == pytest.approx(truths)
    assert [float(row["eval_darkest"]) for row in rows] == pytest.approx([min(truths)] * 15)
    assert 0 == float(rows[0]["size"]) < float(rows[5]["size"]) < float(rows[10]["size"])
    assert len(list(out.glob("samples/eval-*"))) == 15
    assert rows[0]["data"] == str(clips) and "num_inference_steps=50" in rows[0]["sampling"]

    table.write_text("name;price\na;1\n")
    with pytest.raises(UserError, match="not a table of scores"):
        run("out", more, **SCORING)
    assert table.read_text() == "name;price\na;1\n"


def test_an_eval_dataset_is_held_out_whole(flags, tmp_path):
    def score(setup, model, batch):
        return {"first": batch.latents.flatten()[0]}

    held_out = [Latents(100)[number] | {"split": "test"} for number in range(80, 100)]
    expected = sum(row["latents"].flatten()[0].item() for row in held_out) / 20
    script = Script(stock.make_model, stock.step_loss, dataset=lambda args: Latents(3), score=score)
    script = replace(script, eval_dataset=lambda args: held_out)
    stock.main(flags(tmp_path, "--rank 4 --max_train_steps 1"), script)
    assert column(tmp_path, "eval_first") == pytest.approx([expected])
    stock.main(flags(tmp_path, f"--rank 4 --max_train_steps 0 --scores_file {tmp_path}/scores.csv"), script)
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 21


@pytest.mark.parametrize(
    ("more", "functions", "message"),
    [
        ("", {"score": lambda *args: 1.0}, "must return a dict"),
        ("", {"score": lambda *args: {"features": torch.zeros(3)}}, "give the script a summarize"),
        ("", {"score": lambda *args: {"loss": 1}}, "logged already"),
        ("", {"summarize": dict}, "no score"),
        ("", {"eval_dataset": list}, "no dataset"),
        ("--best_by psnr:high", {}, "NAME:max"),
        ("--scores_file a.csv", {}, "needs --max_train_steps 0"),
        ("--window_stride 1 --keep_whole", {}, "drop one"),
    ],
)
def test_refusals(more, functions, message, run):
    with pytest.raises(UserError, match=message):
        run("out", more, **functions)
