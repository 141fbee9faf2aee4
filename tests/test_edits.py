"""An edit to a script is honoured everywhere or refused by name."""

import csv
import functools
import itertools
import json
import re
import shutil
import uuid
from functools import partial

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention import FeedForward
from diffusers.models.attention_processor import CogVideoXAttnProcessor2_0
from helpers import CPU, ROOT, adapted, column, edited_script, error, gradients, identical, python, weights
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import export
import sample
from benchmark import random_batch
from common import rope
from common.checkpointing import named_trainable, read_checkpoint_info
from tools.tiny import TINY_SHAPE
from trainer.engine.fsdp import split_tokens
from trainer.engine.recompute import MODES, tune_blocks
from trainer.errors import UserError
from trainer.model.cogvideox import make_inputs
from trainer.model.finding import open_base
from trainer.model.loading import load_vae
from trainer.model.lora import adapter_off
from trainer.sampling import driver
from trainer.settings.flags import make_parser

LORA, FULL = "train_cogvideox_lora", "train_full_fsdp"
ADD_LORA = (
    "    add_lora(model, args.rank, args.lora_alpha, args.target_modules, seed=args.seed, start=setup.init_lora)\n"
)
UNFREEZE = "    model.patch_embed.proj.requires_grad_(True)\n"


@pytest.fixture
def edited(flags, tmp_path):
    """Run a script with some of its text replaced, and return its output folder."""
    numbers = itertools.count()

    def run(name, edits, more="", out=None, kind="5b", **names):
        out = out or tmp_path / f"edited{next(numbers)}"
        script = edited_script(ROOT / f"{name}.py", edits)
        vars(script).update(names)
        script.main(flags(out, f"--rank 4 {more}" if name == LORA else more, kind))
        return out

    return run


def line_with(words, name):
    lines = (ROOT / f"{name}.py").read_text().splitlines(True)
    return next(line for line in lines if words in line)


def extra(out):
    return load_file(out / "extra_weights.safetensors")


def sampled_latents(monkeypatch, model, *flags):
    found = []
    monkeypatch.setattr(driver, "decode", lambda sampler, latents, shape: found.append(latents) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sample.main(
            [*map(str, flags), *f"--pretrained_model_name_or_path {model} --prompt a --num_inference_steps 2".split()]
        )
    return found[0]


@pytest.mark.parametrize(("name", "precision"), [(LORA, "no"), (LORA, "bf16"), (LORA, "fp16"), (FULL, "no")])
def test_an_unfrozen_layer_starts_from_the_base_and_is_exported(name, precision, edited, model, tmp_path):
    edit = {ADD_LORA: ADD_LORA + ("    " + UNFREEZE if name == FULL else UNFREEZE)}
    out = edited(name, edit, f"--rank 4 --mixed_precision {precision} --learning_rate 1e-5 --use_ema")
    moved = extra(out)["patch_embed.proj.weight"] - weights(model())["patch_embed.proj.weight"]
    assert 1e-5 < moved.abs().max() < 2.1e-5 and extra(out).keys() == extra(out / "ema").keys()
    assert set(extra(out)) == {"patch_embed.proj.weight", "patch_embed.proj.bias"}
    export.main(["--checkpoint", f"{out}/checkpoint-2", "--output_dir", f"{tmp_path}/again"])
    for other in (tmp_path / "again", out / "checkpoint-2"):
        assert identical(extra(other), extra(out)) and identical(weights(other), weights(out))


def test_sampling_the_card_and_init_lora_apply_extra_weights(edited, model, monkeypatch):
    edit = {ADD_LORA: UNFREEZE + "    model.transformer_blocks[0].attn1.to_q.requires_grad_(True)\n" + ADD_LORA}
    out = edited(LORA, edit, "--learning_rate 1e-2")
    snippet = (out / "README.md").read_text().partition("```python\n")[2].partition("video = ")[0]
    exec(snippet, names := {})
    loaded = {name.replace(".base_layer", ""): p for name, p in names["pipe"].transformer.state_dict().items()}
    assert len(extra(out)) == 4 and identical({name: loaded[name] for name in extra(out)}, extra(out))
    options = {"num_frames": 9, "height": 32, "width": 48, "num_inference_steps": 2, "output_type": "latent"}
    expected = names["pipe"]("a", max_sequence_length=34, generator=torch.Generator().manual_seed(0), **options).frames
    torch.testing.assert_close(sampled_latents(monkeypatch, model(), "--lora", out), expected, atol=1e-4, rtol=0)

    again = edited(LORA, edit, f"--init_lora {out} --learning_rate 1e-30")
    assert identical(extra(again), extra(out))


def test_sampling_and_the_card_name_what_they_cannot_apply(edited, model, monkeypatch, capsys):
    head = {ADD_LORA: ADD_LORA + "    model.head = torch.nn.Linear(2, 2)\n"}
    out = edited(LORA, head)
    assert "does not depend on them: head.bias, head.weight" in capsys.readouterr().err
    sampled_latents(monkeypatch, model(), "--lora", out)
    assert (
        "sampling without head." in capsys.readouterr().err and "cannot apply `head." in (out / "README.md").read_text()
    )
    save_file({"patch_embed.proj.weight": torch.zeros(192, 32, 2, 2)}, out / "extra_weights.safetensors")
    with pytest.raises(UserError, match="cannot apply .*patch_embed.proj.weight"):
        sampled_latents(monkeypatch, model(), "--lora", out)


def test_an_adapter_is_exported_at_the_strength_that_the_script_gave_it(edited, train):
    out = edited(LORA, {ADD_LORA: ADD_LORA.replace("args.lora_alpha", "12")})
    assert identical(weights(out), weights(train("--lora_alpha 12")))


class Halved(CogVideoXAttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states, attention_mask=None, image_rotary_emb=None, by=0.5):
        video, text = super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)
        return by * video, text


def with_processor(model, inputs):
    model.transformer_blocks[0].attn1.set_processor(Halved())
    prediction = model(**inputs, attention_kwargs={"by": 0.25, "scale": 0.5}).sample
    model.set_attn_processor(CogVideoXAttnProcessor2_0())  # before the backward pass
    return prediction


def with_inner_hooks(model, inputs):
    seen, blocks = [], model.transformer_blocks
    with (
        blocks[0].attn1.register_forward_hook(lambda module, args, out: (2 * out[0], out[1])),
        blocks[1].ff.register_forward_hook(lambda module, args, out: seen.append(out)),
    ):
        return model(**inputs).sample + seen[0].mean()


def with_block_hooks(model, inputs):
    seen, blocks = [], model.transformer_blocks
    with (
        blocks[0].register_forward_hook(lambda module, args, out: seen.append(out[0])),
        blocks[1].register_forward_hook(lambda module, args, out: (out[0] + seen[0].sin(), out[1])),
    ):
        return model(**inputs).sample + seen[0].mean()


def with_the_adapter_off_in_one_pass(model, inputs):
    with adapter_off(model):
        other = model(**inputs | {"hidden_states": inputs["hidden_states"].clone().requires_grad_()}).sample
    return model(**inputs).sample - 0.5 * other


@pytest.mark.parametrize("call", [with_processor, with_inner_hooks, with_block_hooks, with_the_adapter_off_in_one_pass])
def test_changes_to_blocks_give_the_stock_gradients_in_every_mode(call, model, monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend="aot_eager", **options))
    base = open_base(str(model()))
    inputs, target = make_inputs(base, random_batch(base, TINY_SHAPE), CPU, torch.float32)

    def gradient(transformer, call):
        F.mse_loss(call(transformer, inputs), target).backward()
        return {name: p.grad for name, p in named_trainable(transformer).items()}

    expected = gradient(adapted(base, stock=True), call)
    assert error(gradient(adapted(base), lambda m, inputs: m(**inputs).sample), expected) > 0.05
    for mode, compiled in itertools.product(MODES, (False, True)):
        ours = adapted(base)
        tune_blocks(ours, [mode, mode], compiled)
        assert error(gradient(ours, call), expected) < 1e-5, (mode, compiled)


@pytest.mark.parametrize(("mode", "calls"), [("none", 1), ("selective", 2), ("full", 2), ("offload", 2)])
def test_a_changed_block_keeps_its_recompute_mode(mode, calls, model):
    base, seen = open_base(str(model())), []
    ours = adapted(base)
    tune_blocks(ours, [mode, mode])
    ours.transformer_blocks[1].attn1.register_forward_hook(lambda *args: seen.append(1))
    gradients(base, ours, random_batch(base, TINY_SHAPE))
    assert len(seen) == calls


@pytest.mark.parametrize("call", [with_processor, with_inner_hooks, with_block_hooks])
def test_context_parallel_refuses_what_would_see_a_share_of_the_tokens(call, model):
    base = open_base(str(model()))
    ours = adapted(base)
    tune_blocks(ours, ["none", "none"])
    split_tokens(ours, 0, 1, lambda flat, receive, send: flat)
    with pytest.raises(UserError, match="drop --context_parallel"):
        call(ours, make_inputs(base, random_batch(base, TINY_SHAPE), CPU, torch.float32)[0])


def test_the_summary_says_what_is_really_recomputed(edited, capsys):
    line = line_with("tune_blocks(model", LORA)
    for edits, said in (
        ({line: ""}, "2 none"),
        ({line: "    model.enable_gradient_checkpointing()\n"}, "2 full"),
        ({}, "2 full"),
    ):
        edited(LORA, edits, "--gradient_checkpointing")
        assert re.findall(r"recompute +([^;]*)", capsys.readouterr().out) == [said]


@pytest.mark.parametrize("name", [LORA, FULL])
def test_a_reference_pass_in_inference_mode(name, edited, train):
    old = line_with("    clean = ", name)
    where = "base, batch, device, dtype"
    indent = old.removesuffix(old.lstrip())
    reference = f"{indent}with torch.inference_mode():\n{indent}    model(**make_inputs({where})[0])\n"
    rope._tables.cache_clear()
    out = edited(name, {old: reference + old}, make_inputs=make_inputs)
    assert identical(weights(out), weights(train(fsdp=name == FULL)))


def lora_plus(args, params):
    down, up = ([p for name, p in params.items() if side in name] for side in ("lora_A", "lora_B"))
    return [{"params": down, "weight_decay": 0}, {"params": up, "lr": 16 * args.learning_rate, "weight_decay": 0.1}]


@pytest.mark.parametrize("name", [LORA, FULL])
def test_parameter_groups_keep_their_rates_and_decay(name, edited):
    edits = {"Script(make_model, step_loss)": "Script(make_model, step_loss, parameter_groups=groups)"}
    run = partial(edited, name, edits, lora_plus=lora_plus, groups=lambda s, p: lora_plus(s.args, p))
    more = "--rank 4 --max_train_steps 3 --checkpointing_steps 1"
    straight = run(more)
    first = weights(straight / "checkpoint-1")  # Adam's first step is its rate
    assert max(p.abs().max() for name, p in first.items() if "lora_B" in name) == pytest.approx(16e-3, rel=1e-3)
    assert identical(weights(run(f"{more} --resume_from_checkpoint {straight}/checkpoint-1")), weights(straight))


def test_a_trainable_that_the_optimizer_or_the_model_lacks_is_refused(edited):
    with pytest.raises(UserError, match="not in the optimizer: transformer_blocks.0"):
        edited(LORA, {"build_optimizer(run, params)": "build_optimizer(run, dict(list(params.items())[1:]))"})
    with pytest.raises(UserError, match="set its module on the model"):
        edited(LORA, {"(prediction, target,": "(head(prediction), target,"}, head=nn.Linear(6, 6))


def test_frozen_weights_leave_as_they_came(edited, model, tmp_path):
    stored = shutil.copytree(model(), tmp_path / "fp16")
    file = next(stored.glob("transformer/*.safetensors"))
    save_file({name: tensor.half() for name, tensor in weights(model()).items()}, file)
    line = "    return model\n"
    only = "    for name, p in model.named_parameters():\n        p.requires_grad_('attn1' in name)\n"
    out = edited(FULL, {line: only + line}, f"--pretrained_model_name_or_path {stored} --mixed_precision bf16")
    for name, tensor in weights(stored).items():
        assert torch.equal(weights(out)[name], tensor) or "attn1" in name
    export.main(["--checkpoint", f"{out}/checkpoint-2", "--output_dir", f"{tmp_path}/again"])
    assert identical(weights(tmp_path / "again"), weights(out)) and not identical(weights(out), weights(stored))


def test_frozen_weights_that_the_script_changed_are_exported_or_named(edited, tmp_path, capsys):
    edit = {
        "    return model\n": "    torch.nn.init.ones_(model.proj_out.requires_grad_(False).bias)\n    return model\n"
    }
    out = edited(FULL, edit)
    assert weights(out)["proj_out.bias"].eq(1).all()
    with pytest.raises(UserError, match="changed frozen weights .proj_out.bias"):
        export.main(["--checkpoint", f"{out}/checkpoint-2", "--output_dir", f"{tmp_path}/again"])
    edited(LORA, edit)
    assert "exports leave out: proj_out.bias" in capsys.readouterr().err


def test_a_widened_layer_is_exported_with_its_config(edited, tmp_path):
    wider = "    model.proj_out = torch.nn.Linear(192, 128)\n"
    edits = {"    return model\n": wider + "    return model\n"}
    out = edited(FULL, edits | {".sample.float()": ".sample.float()[:, :, :16]"})
    export.main(["--checkpoint", f"{out}/checkpoint-2", "--output_dir", f"{tmp_path}/again"])
    for folder in (out, tmp_path / "again"):
        loaded = diffusers.CogVideoXTransformer3DModel.from_pretrained(folder / "transformer")
        assert loaded.config.out_channels == 32 and identical(loaded.state_dict(), weights(out))


def test_any_logged_number_gets_a_column_a_chart_and_a_curve(edited, train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    line = "            was_stopped = "
    out = train()
    more = "--max_train_steps 4 --resume_from_checkpoint latest --report_to tensorboard"
    edited(LORA, {line: f"            log(done, mine=torch.tensor(done / 2))\n{line}"}, more, out)
    with open(out / "metrics.csv") as file:
        rows = list(csv.reader(file))
    assert {len(row) for row in rows} == {11} and [row[-1] for row in rows] == ["mine", "", "", "1.5", "2.0"]
    assert column(out, "step") == [1, 2, 3, 4] and "<b>mine</b>" in (out / "report.html").read_text()
    assert [event.value for event in EventAccumulator(str(out / "logs/cogtune")).Reload().Scalars("mine")] == [1.5, 2]


def test_a_flag_of_ones_own_round_trips(edited, tmp_path, flags):
    edits = {
        "F.mse_loss(prediction": "setup.args.gamma * F.mse_loss(prediction",
        "step_loss)\n": "step_loss, add_flags)\n",
    }
    script = edited_script(ROOT / f"{LORA}.py", edits)
    script.add_flags = lambda flag: flag("gamma", float, 5.0, "100% mine")
    script.main(flags(tmp_path / "first", "--rank 4 --gamma 2"))
    script.main(["--config", f"{tmp_path}/first/config.yaml", "--output_dir", f"{tmp_path}/second"])
    assert column(tmp_path / "second", "loss") == column(tmp_path / "first", "loss")
    assert read_checkpoint_info(tmp_path / "second/checkpoint-2")["settings"]["gamma"] == 2
    assert "100% mine (5.0)" in make_parser(False, script.add_flags).format_help()


def test_one_declaration_says_all_about_a_flag(edited, tmp_path, monkeypatch, capsys):
    def add_flags(flag):
        flag("teacher", str, None, path=True, needs="use_ema", fixed=True)
        flag("key", str, None, stored=False, idle_without="teacher")

    def run(more, out=None):
        return edited(LORA, {"step_loss)\n": "step_loss, add_flags)\n"}, more, out, add_flags=add_flags)

    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(UserError, match="--teacher needs --use_ema"):
        run("--teacher a")
    secret = uuid.uuid4().hex
    run(f"--key {secret} --dry_run")
    assert re.search("--key.*--teacher", capsys.readouterr().err)
    (tmp_path / "a").write_text("weights")
    out = run(f"--teacher=~/a --use_ema --key {secret}")
    assert read_checkpoint_info(out / "checkpoint-2")["settings"]["teacher"] == str(tmp_path / "a")
    assert not any(secret.encode() in path.read_bytes() for path in out.rglob("*") if path.is_file())
    with pytest.raises(UserError, match="cannot be resumed(?s:.*)--teacher: b"):
        run("--teacher b --use_ema --resume_from_checkpoint latest", out)
    (tmp_path / "a").rename(tmp_path / "moved")
    run("--teacher ~/moved --use_ema --resume_from_checkpoint latest --max_train_steps 3", out)
    (tmp_path / "moved").write_text("other weights")
    with pytest.raises(UserError, match="cannot be resumed(?s:.*)--teacher: a file"):
        run("--teacher ~/moved --use_ema --resume_from_checkpoint latest", out)


@pytest.mark.parametrize(
    "name, kind, default, typed",
    [
        ("eval_share", float, 0.5, "--eval_share 0.5"),
        ("beta1", float, 0.1, "--adam_beta1 0.1"),
        ("frame_schedule", str, "2:0.5", "--frame_schedule 2:0.5"),
        ("random_flip", float, 1.0, "--random_flip 1"),
    ],
)
def test_declaring_one_of_our_flags_changes_its_default(name, kind, default, typed, edited, train):
    edit = {"step_loss)\n": "step_loss, add_flags)\n"}
    out = edited(LORA, edit, add_flags=lambda flag: flag(name, kind, default))
    assert identical(weights(out), weights(train(typed)))
    assert not identical(weights(out), weights(train()))


def test_a_default_that_our_flag_cannot_take_is_refused():
    with pytest.raises(UserError, match="--windows.*new name"):
        make_parser(False, lambda flag: flag("windows", str, "hann"))


def test_a_scripts_own_logging_is_printed():
    code = "import logging; from trainer import run_script; run_script(lambda: logging.warning('mine'))"
    assert "mine" in python("-c", code).stderr


def test_each_sample_has_its_own_generator_whatever_the_batch_size(edited):
    def draws(more):
        def note(batch):
            if type(torch.zeros(1)) is Tensor:  # not for the planner
                found.extend((batch.step, s.clip, torch.rand((), generator=s.generator).item()) for s in batch.samples)

        found, line = [], "    prediction = "
        edited(LORA, {line: f"    note(batch)\n{line}"}, more, note=note)
        return found

    batched = draws("--train_batch_size 3")
    assert batched == draws("--gradient_accumulation_steps 3") and len({draw for _, _, draw in batched}) == 6
    assert [step for step, _, _ in batched] == [0, 0, 0, 1, 1, 1]


def test_draws_from_the_global_generator_resume_exactly_and_eval_uses_the_scripts_loss(edited, train):
    edit = {"F.mse_loss(prediction,": "3 * F.mse_loss(F.dropout(prediction, 0.5, model.training),"}
    more = "--max_train_steps 3 --checkpointing_steps 1"
    straight = edited(LORA, edit, f"{more} --eval_steps 1")
    resumed = edited(LORA, edit, f"{more} --resume_from_checkpoint {straight}/checkpoint-1")
    assert identical(weights(resumed), weights(straight))
    ours, plain = (json.loads((out / "baseline.json").read_text()) for out in (straight, train("--eval_steps 1")))
    assert ours["eval_loss"] == pytest.approx(3 * plain["eval_loss"])


def test_the_plan_counts_a_second_model_and_a_second_pass(edited):
    def plan(edits, **names):
        out = edited(LORA, edits, "--dry_run --recompute none --mixed_precision no --height 128 --width 128", **names)
        return json.loads((out / "plan.json").read_text())

    plain, size = plan({}), 4 * 1262912 / 2**30
    twice = plan({"Script(make_model, step_loss)": "Script(make_model, step_loss, passes=2)"})
    assert twice["tflop_per_step"] == pytest.approx(2 * plain["tflop_per_step"], rel=0.01)
    assert twice["activations_gib"] > 1.6 * plain["activations_gib"]
    teacher = plan({"    return model\n": "    model.teacher = load_transformer(setup.base)\n    return model\n"})
    assert teacher["weights_gib"] == pytest.approx(plain["weights_gib"] + size)


@pytest.mark.parametrize("name", [LORA, FULL])
def test_a_frozen_teacher_and_vae_serve_the_loss_and_stay_out_of_the_exports(name, edited, train):
    added = "    model.teacher = load_transformer(setup.base)\n"
    added += "    model.vae = load_vae(setup.base, setup.device, setup.dtype, False)\n"
    loss = """    with torch.no_grad():
        taught = model.teacher(**inputs).sample
    prediction = model(**inputs).sample.float()
    pixels = model.vae.decode(prediction.transpose(1, 2)).sample
    return {"loss": F.mse_loss(prediction, target) + 0 * pixels.mean(), "apart": F.mse_loss(prediction, taught)}
"""
    edits = {
        "    return model\n": added + "    return model\n",
        "    prediction = model(**inputs).sample.float()\n": loss,
    }
    out = edited(name, edits, load_vae=load_vae)
    assert (
        identical(weights(out), weights(train(fsdp=name == FULL))) and not (out / "extra_weights.safetensors").exists()
    )
    assert column(out, "apart")[0] < 1e-10 < column(out, "apart")[1]


def test_a_teacher_that_is_set_before_the_adapter_gets_none(edited, train):
    loss = """    prediction = model(**inputs).sample.float()
    prediction = prediction + 0.1 * model.teacher(**inputs).sample
"""
    teacher, runs = "    model.teacher = load_transformer(setup.base)\n", []
    for lines in (teacher + ADD_LORA, ADD_LORA + teacher):
        runs.append(edited(LORA, {ADD_LORA: lines, "    prediction = model(**inputs).sample.float()\n": loss}))
    assert not (runs[0] / "extra_weights.safetensors").exists()
    assert identical(*map(weights, runs))


def test_a_loss_that_needs_real_values_is_planned_like_any_other(edited, capsys):
    out = edited(LORA, {"(prediction, target,": "(prediction[target > 0], target[target > 0],"})
    said = capsys.readouterr()
    assert "warning" not in said.err and "2 none" in said.out
    assert column(out, "step") == [1, 2]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(192))

    def forward(self, attn, hidden_states, encoder_hidden_states, attention_mask=None, image_rotary_emb=None):
        video, text = CogVideoXAttnProcessor2_0()(attn, hidden_states, encoder_hidden_states, None, image_rotary_emb)
        return video + self.gate, text


class GatedByCall(Gated):
    __call__ = Gated.forward


def test_a_trainable_processor_works_in_half_precision_or_is_told_what_it_would_miss(edited, train):
    edit = {
        "    return model\n": "    model.transformer_blocks[0].attn1.set_processor(Processor())\n    return model\n"
    }
    with pytest.raises(UserError, match="Gated would get no positions"):
        edited(LORA, edit, Processor=Gated)
    out = edited(LORA, edit, "--mixed_precision bf16 --recompute full", Processor=GatedByCall)
    assert column(out, "loss")[0] == pytest.approx(column(train(), "loss")[0], rel=0.01)
    assert extra(out)["transformer_blocks.0.attn1.processor.gate"].abs().max() > 1e-3


def test_a_full_fine_tune_starts_another_whole_and_an_edited_loss_is_announced(edited, capsys):
    edit = {"    return model\n": "    model.head = torch.nn.Linear(2, 2)\n    return model\n"}
    out = edited(FULL, edit, "--eval_steps 2", kind="5b-I2V")
    again = edited(FULL, edit, f"--eval_steps 2 --seed 1 --init_lora {out}", kind="5b-I2V")
    assert json.loads((again / "baseline.json").read_text())["eval_loss"] == column(out, "eval_loss")[0]
    assert identical(extra(again), extra(out))
    for change in ({}, {"F.mse_loss": "2 * F.mse_loss"}):
        edited(FULL, edit | change, "--resume_from_checkpoint latest", out, "5b-I2V")
        assert ("a script that has changed" in capsys.readouterr().out) == bool(change)


def test_the_loss_runs_only_on_real_batches_so_it_may_cache_its_tables(edited, train):
    seen, table = [], functools.cache(lambda size: torch.ones(size))
    edit = {'    return {"loss":': '    seen.append(batch.step)\n    errors = errors * table(1)\n    return {"loss":'}
    assert identical(weights(edited(LORA, edit, seen=seen, table=table)), weights(train()))
    assert seen == [0, 1]


@pytest.mark.parametrize("name", [LORA, FULL])
def test_what_a_script_adds_keeps_its_type(name, edited):
    added = '    model.register_buffer("table", torch.tensor(0.99915))\n'
    added += "    model.reward = torch.nn.Linear(1, 1).requires_grad_(False)\n"
    added += "    model.reward.weight.fill_(0.99915)\n"
    report = '"table": model.table, "weight": model.reward.weight.sum(), "loss":'
    out = edited(
        name, {"    return model\n": added + "    return model\n", '"loss":': report}, "--mixed_precision bf16"
    )
    assert column(out, "table") == column(out, "weight") == pytest.approx([0.99915] * 2, abs=1e-7)


def test_a_step_that_cannot_fit_its_passes_stops_with_the_setting_to_change(edited):
    edit = {"model(**inputs).sample.float()": "sum(model(**inputs).sample for _ in range(3))"}
    more = "--height 256 --width 256 --recompute none --mixed_precision no"
    one = json.loads((edited(LORA, {}, f"{more} --dry_run") / "plan.json").read_text())["peak_gib"]
    with pytest.raises(UserError, match="keeps 2 forward pass.*--recompute auto"):
        edited(LORA, edit, f"{more} --memory_budget {1.1 * one}")


def test_a_step_that_keeps_more_passes_than_fit_names_the_passes_that_work(edited):
    edit = {"model(**inputs).sample.float()": "(model(**inputs).sample + model(**inputs).sample) / 2"}
    more = "--height 256 --width 256 --mixed_precision no"
    one = json.loads((edited(LORA, {}, f"{more} --dry_run --recompute none") / "plan.json").read_text())["peak_gib"]
    tight = f"{more} --memory_budget {1.08 * one}"
    with pytest.raises(UserError, match="give its Script passes=2"):
        edited(LORA, edit, tight)
    declared = edited(LORA, edit | {"Script(make_model, step_loss)": "Script(make_model, step_loss, passes=2)"}, tight)
    assert error(weights(declared), weights(edited(LORA, edit, more))) < 1e-3


def test_a_step_with_more_tokens_than_planned_goes_on_leaner_with_the_same_result(edited, capsys):
    edit = {"model(**inputs).sample.float()": "model(**twice(inputs)).sample[:1].float()"}
    batched = ("hidden_states", "encoder_hidden_states", "timestep")
    more = "--height 256 --width 256 --mixed_precision no"

    def twice(inputs):
        return inputs | {name: torch.cat([inputs[name]] * 2) for name in batched}

    plain = edited(LORA, {}, more)
    one = json.loads((edited(LORA, {}, f"{more} --dry_run --recompute none") / "plan.json").read_text())["peak_gib"]
    out = edited(LORA, edit, f"{more} --memory_budget {1.7 * one}", twice=twice)
    assert "of 2 x 802 tokens" in capsys.readouterr().out
    assert error(weights(out), weights(plain)) < 1e-3


def test_a_run_keeps_a_copy_of_its_script_and_the_earlier_one_when_it_changes(flags, tmp_path):
    text, path, out = (ROOT / f"{LORA}.py").read_text(), tmp_path / "mine.py", tmp_path / "out"
    for steps, version in ((1, text), (2, text + "# changed\n")):
        path.write_text(version)
        edited_script(path).main(flags(out, f"--rank 4 --max_train_steps {steps} --resume_from_checkpoint latest"))
        assert (out / "script_copy/mine.py").read_text() == version
    assert [copy.read_text() for copy in out.glob("replaced-*/script_copy/mine.py")] == [text]


def test_a_patch_inside_one_of_torchs_decorators_is_honoured(edited, monkeypatch):
    gain, real = [1.0], FeedForward.forward
    monkeypatch.setattr(FeedForward, "forward", torch.autocast("cpu", enabled=False)(lambda m, x: gain[0] * real(m, x)))
    edit = {"    prediction = ": "    gain[0] = 1.0 + batch.step\n    prediction = "}
    fast, plain = (edited(LORA, edit, more, gain=gain) for more in ("", "--no-fast_paths"))
    assert column(fast, "loss") == pytest.approx(column(plain, "loss"), rel=1e-5)


def test_passes_that_are_freed_and_a_steps_own_leaves_are_no_reason_to_stop(edited, train):
    probe = """    for _ in range(3):
        x = inputs["hidden_states"].detach().requires_grad_()
        torch.autograd.grad(model(**inputs | {"hidden_states": x}).sample.mean(), x)
    inputs["hidden_states"].requires_grad_().square().mean().backward()
"""
    more = "--height 256 --width 256 --mixed_precision no"
    one = json.loads((train(f"{more} --dry_run --recompute none") / "plan.json").read_text())["peak_gib"]
    out = edited(LORA, {"    prediction = ": probe + "    prediction = "}, f"{more} --memory_budget {1.1 * one}")
    assert error(weights(out), weights(train(more))) < 1e-4
