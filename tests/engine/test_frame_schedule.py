"""--frame_schedule: a step on some of a clip's frames is the matching slice of the whole step."""

import json

import pytest
import torch
from helpers import ROOT, column, edited_script, identical, weights
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tools import tiny
from trainer import UserError
from trainer.files.video import write_video
from trainer.model.cogvideox import Shape
from trainer.run import losses as losses_module


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """Flags for clips of 9 latent frames, which 1.5 pads to 5 pairs. Beside them lie moving masks."""
    folder, shape = tmp_path_factory.mktemp("long"), Shape(33, 32, 48)
    tiny.make_clips(folder / "clips", 2, shape)
    for index in range(2):
        write_video(folder / f"pairs/{index:03}.mp4", tiny.moving_square("yellow", "left", shape, index / 2), 8)
    return f"--data_root {folder}/clips --max_num_frames 33", folder / "pairs"


@pytest.fixture
def calls(monkeypatch):
    """For each real step: the transformer's inputs, its prediction and the whole batch."""
    seen, real = [], losses_module.script_losses

    def noting(script, setup, model, batch):
        def note(module, args, inputs, output):
            seen.append((inputs, output.sample.detach(), batch, setup.base))

        with model.register_forward_hook(note, with_kwargs=True):
            return real(script, setup, model, batch)

    monkeypatch.setattr(losses_module, "script_losses", noting)
    return seen


def frames_among(part, whole):
    """Find each frame of `part` in `whole`, by its content."""
    return [[torch.equal(frame, other) for other in whole.unbind(1)].index(True) for frame in part.unbind(1)]


@pytest.mark.parametrize(
    ("kind", "more", "fsdp"),
    [
        ("5b", "--controls {pairs} --train_batch_size 2", False),
        ("1.5-5B", "", True),
        ("1.5-5B-I2V", "--last_frame", False),
    ],
)
def test_inputs_positions_and_loss_are_slices_of_the_whole_steps(kind, more, fsdp, long, train, calls):
    more = f"{long[0]} {more.format(pairs=long[1])} --masks {long[1]} --unmasked_weight 0.1 --max_train_steps 6"
    train(more, kind, fsdp=fsdp)
    out = train(f"{more} --frame_schedule 3:0.5 4:0.8", kind, fsdp=fsdp)
    span, total, chosen = (1, 9, []) if kind == "5b" else (2, 10, [])
    for (whole, *_), (part, prediction, batch, base), loss in zip(
        calls[:6], calls[6:], column(out, "loss"), strict=True
    ):
        kept = frames_among(part["hidden_states"], whole["hidden_states"])
        chosen.append(kept)
        assert kept == sorted(set(kept)) and kept[0] == 0 and (kept[-1] == total - 1 or "last_frame" not in more)
        assert span == 1 or kept == [frame for first in kept[::2] for frame in (first - first % 2, first + 1)]
        tokens = [6 * (frame // span) + place for frame in kept[::span] for place in range(6)]
        for ours, table in zip(part["image_rotary_emb"], whole["image_rotary_emb"]):
            assert torch.equal(ours, table[tokens])
        assert all(torch.equal(part[name], whole[name]) for name in ("timestep", "encoder_hidden_states"))

        alpha_bar = base.alphas_cumprod[batch.timesteps].view(-1, 1, 1, 1, 1)
        clean = torch.cat([batch.latents[:, : total - 9], batch.latents], dim=1) * base.vae["scaling_factor"]
        target = (alpha_bar.sqrt() * batch.noise - (1 - alpha_bar).sqrt() * clean)[:, kept]
        mask = batch.mask[:, kept].expand_as(target).flatten(1)
        errors = (prediction - target).square().flatten(1)
        assert loss == pytest.approx(((mask * errors).sum(1) / mask.sum(1)).mean().item(), rel=1e-4)
    assert [len(kept) for kept in chosen] == [3 * span] * 3 + [4 * span] * 2 + [total]
    assert len(set(map(tuple, chosen[:3]))) > 1


@pytest.mark.parametrize("kind", ["5b", "1.5-5B", "1.5-5B-I2V"])
def test_the_planner_counts_the_work_of_the_real_steps(kind, long, train, monkeypatch):
    more = f"{long[0]} --frame_schedule 2:0.5 3:0.75 --max_train_steps 4 --recompute none --mixed_precision no"
    plan = json.loads((train(f"{more} --dry_run", kind) / "plan.json").read_text())
    counted, real = [], losses_module.script_losses

    def attention(q, k, v, *args, **kwargs):
        return 4 * q.numel() * k[2]

    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    formulas = {kernel: attention, backward: lambda grad, *args, **kwargs: 2.5 * attention(*args)}
    formulas[torch.ops.aten.addmm_] = lambda out, a, b, **kwargs: 2 * a.numel() * b[1]

    def counting(script, setup, model, batch):
        with (
            FlopCounterMode(display=False, custom_mapping=formulas) as counter,
            sdpa_kernel(SDPBackend.FLASH_ATTENTION),
        ):
            real(script, setup, model, batch)["loss"].backward()
        counted.append(counter.get_total_flops())
        return real(script, setup, model, batch)

    monkeypatch.setattr(losses_module, "script_losses", counting)
    train(more, kind)
    assert counted == sorted(counted) and len(set(counted)) == 3
    # The plan counts a gradient for the first block's input too, which shows with two blocks.
    assert counted[-1] == pytest.approx(plan["tflop_per_step"] * 1e12, rel=0.05)
    assert sum(counted) / 4 == pytest.approx(plan["mean_tflop_per_step"] * 1e12, rel=0.05)


def test_a_resume_is_exact_and_the_eval_loss_is_of_whole_clips(long, train):
    more = f"{long[0]} --max_train_steps 4 --checkpointing_steps 1 --eval_steps 4"
    straight = train(f"{more} --frame_schedule 3:0.75")
    resumed = train(f"{more} --frame_schedule 3:0.75 --resume_from_checkpoint {straight}/checkpoint-1")
    assert identical(weights(resumed), weights(straight)) and column(resumed, "loss") == column(straight, "loss")
    assert (train(more) / "baseline.json").read_text() == (straight / "baseline.json").read_text()


def test_short_steps_recompute_less(long, train, monkeypatch):
    more = f"{long[0]} --height 128 --width 128 --frame_schedule 2:0.5 --mixed_precision no"
    needed = json.loads((train(f"{more} --dry_run --recompute selective") / "plan.json").read_text())["peak_gib"]
    modes, real = [], losses_module.script_losses

    def noting(script, setup, model, batch):
        losses = real(script, setup, model, batch)
        modes.append(model.transformer_blocks[0].recompute_mode)
        return losses

    monkeypatch.setattr(losses_module, "script_losses", noting)
    train(f"{more} --memory_budget {needed / 0.93}")
    assert [mode == "none" for mode in modes] == [True, False]


@pytest.mark.parametrize(
    ("stages", "kind", "message"),
    [
        ("2:0.5", "2b", "CogVideoX-2b adds positions from a table"),
        ("2:0.5", "5b-I2V", "CogVideoX-5b-I2V adds positions from a table"),
        ("1:0.5", "1.5-5B-I2V", "at least 2 frames"),
        ("2:0.5 --last_frame", "1.5-5B-I2V", "at least 3 frames"),
        ("2:0.8 1:0.5", "5b", "must rise"),
        ("0.5:0.5", "5b", "is not FRAMES:SHARE"),
        ("2", "5b", "is not FRAMES:SHARE"),
    ],
)
def test_refusals(stages, kind, message, train, no_weights):
    with pytest.raises(UserError, match=message):
        train(f"--frame_schedule {stages}", kind)


def test_none_overrules_a_config_file(train, tmp_path):
    (tmp_path / "a.yaml").write_text("frame_schedule: 2:0.5\nsize_schedule: null")
    out = train(f"--config {tmp_path}/a.yaml --frame_schedule none", "2b")
    assert identical(weights(out), weights(train("", "2b")))


@pytest.mark.parametrize(("kind", "latent_frames"), [("5b", 2), ("1.5-5B", 4)])
def test_the_summary_counts_latent_frames(kind, latent_frames, train, capsys):
    train("--frame_schedule 2:0.5", kind)
    assert f"at most {latent_frames} latent frames until step 1, then all" in capsys.readouterr().out


def test_a_script_that_would_ignore_it_is_refused(flags, tmp_path):
    edit = {"    batch, inputs, target = trainer.keep_frames(base, batch, inputs, target)\n": ""}
    with pytest.raises(UserError, match="--frame_schedule"):
        edited_script(ROOT / "train_cogvideox_lora.py", edit).main(flags(tmp_path, "--frame_schedule 2:0.5"))


@pytest.mark.parametrize(("stages", "warning"), [("3:0.5", "no effect from 3:0.5"), ("2:1", "never reaches whole")])
def test_warnings(stages, warning, train, capsys):
    train(f"--frame_schedule {stages} --cache_only")
    assert warning in capsys.readouterr().err
