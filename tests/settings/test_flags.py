"""Flags and config files: each has its effect, or is refused with the mend before any weights load."""

import argparse
import re
import shlex
import shutil

import diffusers
import pytest
import torch
import yaml
from helpers import ROOT, adapted, column, error, gradients, identical, python, weights

import train_cogvideox_lora
import trainer
from common.checkpointing import named_trainable, read_plain_state
from trainer.errors import UserError
from trainer.model.finding import open_base
from trainer.model.lora import initial_lora
from trainer.settings.asked import parse_flags
from trainer.settings.derived import optimizer_for
from trainer.settings.flags import make_parser
from trainer.settings.read import read_settings

REFUSED = {
    "--max_num_frames 48": "41 or 49",
    "--height 40": "32 or 48",
    "--rank 0": "whole number at least 1",
    "--learning_rate nan": "number above 0",
    "--lerning_rate 1": "did you mean --learning_rate",
    "--video_resolution_buckets 9x32": "FRAMESxHEIGHTxWIDTH",
    "--pretrained_model_name_or_path /no/such/folder": "no folder /no/such/folder",
    "--pretrained_model_name_or_path nobody/nothing": "the Hub gave no model",
    "--pretrained_model_name_or_path {model}/transformer": "give the folder above it",
    "--variant fp16": "no weights of the variant fp16",
    "--data_root /no/such/folder": "no data folder",
    "--optimizer adamx": "unknown optimizer",
    "--optimizer prodigy --use_8bit": "go with adam or adamw",
    "--use_torchao": "add use_8bit",
    "--optimizer_args momentum=1": "rejects its options",
    "--lr_scheduler linear --lr_scheduler_args decay=1": "no option 'decay'",
    "--lr_scheduler piecewise_constant": "needs step_rules",
    "--lr_scheduler_args warmup=1": "warmup must be below 1",
    "--timestep_sampler log_normal --timestep_sampler_args scale=-1": "positive number",
    "--target_modules to_q to_x": "to_x matches no linear layer",
    "--lora_formats comfyui": "suits only CogVideoX 1.5",
    "--init_lora missing.safetensors": "no adapter at",
    "--init_lora {model}/vae/diffusion_pytorch_model.safetensors": "not a LoRA",
    "--gradient_checkpointing --recompute none": "means --recompute full",
    "--offload_activations --recompute none": "use --recompute auto, selective or full",
    "--offload_gradients": "needs --use_cpu_offload_optimizer",
    "--use_cpu_offload_optimizer": "needs a CUDA device",
    "--use_cpu_offload_optimizer --offload_gradients --gradient_accumulation_steps 2": "only the last micro-batch",
    "--blocks_to_swap 3": "at most 2",
    "--context_parallel 2": "belong to train_full_fsdp.py",
    "--plan_ranks 2": "needs --dry_run",
    "--validation_prompt a --validation_images a.png": "takes no image",
    "I2V --validation_prompt a": "pass --validation_images",
    "I2V --validation_prompt a --validation_images gone.png": "gone.png is missing",
    "I2V --validation_prompt a:::b:::c --validation_images a:::b": "2 validation images for 3",
    "I2V --max_num_frames 17": "takes only 9x32x48",
    "FSDP --mixed_precision fp16": "use --mixed_precision bf16",
    "FSDP --optimizer prodigy": "wrong or fails on sharded",
    "FSDP --use_8bit": "adamw-ao-8bit",
    "FSDP --base_precision nf4": "are for train_cogvideox_lora.py",
    "FSDP --dp_replicate 2": "must divide the number of processes, 1",
    "FSDP --lora_alpha 2": "need --rank",
}


@pytest.mark.parametrize("more", REFUSED)
def test_refusals(more, train, model, no_weights):
    text = more.removeprefix("I2V").removeprefix("FSDP").format(model=model())
    with pytest.raises(UserError, match=REFUSED[more]):
        train(text, "5b-I2V" if more.startswith("I2V") else "5b", fsdp=more.startswith("FSDP"))


def test_a_cut_off_download_is_found_before_any_weights_load(train, model, tmp_path, no_weights):
    broken = shutil.copytree(model(), tmp_path / "broken")
    file = next(broken.glob("transformer/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(UserError, match="not a whole safetensors file"):
        train(f"--pretrained_model_name_or_path {broken}")


def test_a_refusal_is_one_plain_line_with_status_2(flags, tmp_path):
    result = python("train_cogvideox_lora.py", *flags(tmp_path, "--height 40"))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_flags_that_must_not_change_the_result(train):
    plain = weights(train("--train_batch_size 2"))
    for more in ("--gradient_checkpointing", "--recompute selective", "--offload_activations", "--blocks_to_swap 2"):
        torch.testing.assert_close(weights(train(f"--train_batch_size 2 {more}")), plain, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("more", "changes"),
    [
        ("", {}),
        ("--beta1 0.5 --beta2 0.25", {"betas": (0.5, 0.25)}),
        ("--weight_decay 30 --epsilon 1e-3", {"weight_decay": 30, "eps": 1e-3}),
        ("--scale_lr", {"lr": 2e-3}),
        ("--optimizer_args maximize=true", {"maximize": True}),
        ("--max_grad_norm 1e-6", {"clip": 1e-6}),
        ("--lora_alpha 1", {"alpha": 1}),
        ("--seed 1", {"seed": 1}),
        ("--lr_scheduler_args warmup=0.5", {"factors": (0.5, 0.75)}),
    ],
)
def test_optimizer_flags_give_the_weights_of_a_loop_written_by_hand(more, changes, train, model, monkeypatch):
    batches = record_batches(monkeypatch)
    out = train(f"--train_batch_size 2 {more}")
    options = {"lr": 1e-3, "betas": (0.9, 0.95), "weight_decay": 1e-4} | changes
    clip, alpha, seed = options.pop("clip", 1), options.pop("alpha", 4), options.pop("seed", 0)
    factors, base = options.pop("factors", (1, 1)), open_base(str(model()))
    stock = adapted(base, stock=True, alpha=alpha)
    params = named_trainable(stock)
    stock.load_state_dict(initial_lora(params, seed), strict=False)
    start = {name: p.detach().clone() for name, p in params.items()}
    optimizer = torch.optim.AdamW(params.values(), **options)
    for batch, factor in zip(batches, factors, strict=True):
        gradients(base, stock, batch)
        torch.nn.utils.clip_grad_norm_(params.values(), clip)
        optimizer.param_groups[0]["lr"] = factor * options["lr"]
        optimizer.step()
    assert error(read_plain_state(out / "checkpoint-2")["weights"], params, start) < 2e-3


def record_batches(monkeypatch):
    batches, real = [], trainer.step_batches
    monkeypatch.setattr(trainer, "step_batches", lambda *a: (batches.append(b) or b for b in real(*a)))
    return batches


def test_data_flags_reach_the_batches(train, model, monkeypatch):
    batches = record_batches(monkeypatch)

    def first(more):
        train(f"--train_batch_size 10 --max_train_steps 1 {more}")
        return batches[-1]

    plain, text_encoder = first(""), diffusers.CogVideoXPipeline.from_pretrained(model())
    assert sorted((plain.timesteps // 100).tolist()) == list(range(10))
    assert len(set((first("--no-stratified").timesteps // 100).tolist())) < 10
    narrow = first("--timestep_sampler log_normal --timestep_sampler_args scale=1e-6")  # sigma 1 is alpha_bar 1/2
    assert open_base(str(model())).alphas_cumprod[narrow.timesteps].tolist() == pytest.approx([0.5] * 10, abs=2e-3)
    assert abs(torch.cosine_similarity(first("--seed 1").noise.flatten(), plain.noise.flatten(), dim=0)) < 0.05
    for more, caption in (("--id_token X", f"X {plain.samples[0].caption}"), ("--caption_dropout_p 1", "")):
        expected = text_encoder.encode_prompt(caption, do_classifier_free_guidance=False, max_sequence_length=34)[0]
        torch.testing.assert_close(first(more).text[:1], expected)


@pytest.mark.parametrize(
    ("more", "stored", "computed"),
    [
        ("--mixed_precision bf16", torch.bfloat16, torch.bfloat16),
        ("--base_precision fp8", torch.float8_e4m3fn, torch.float32),
        ("--base_precision int8", torch.int8, torch.float32),
        ("--base_precision nf4", torch.uint8, torch.float32),
    ],
)
def test_precision_flags_reach_the_weights(more, stored, computed, train, monkeypatch):
    def note(run, model):
        layer = model.transformer_blocks[1].ff.net[2]
        seen.add((layer.packed[0] if hasattr(layer, "packed") else layer.weight).dtype)
        model.proj_out.register_forward_hook(lambda module, args, out: seen.add(out.dtype))

    seen = set()
    monkeypatch.setattr(trainer, "print_summary", note)
    train(more)
    assert seen == {stored, computed}


@pytest.mark.parametrize("sharded", [False, True])
def test_help_is_one_screen_and_help_all_has_every_flag(sharded, capsys):
    def shown(flag):
        with pytest.raises(SystemExit, match="0"):
            parse_flags([flag], sharded, lambda flag: flag("mine", int, 1, "a script's own"))
        return capsys.readouterr().out

    short, whole = shown("--help"), shown("--help_all")
    assert len(short.splitlines()) < 80 and 20 < len(re.findall(r"^  --", short, re.M)) < 32
    assert "--mine" in short and "--help_all" in short and "docs/" not in whole
    actions = [action for action in make_parser(sharded)._actions if action.help != argparse.SUPPRESS]
    assert len(actions) > 100 and all(action.option_strings[0] in whole for action in actions)


def test_a_recipes_help_opens_with_its_docstring(capsys):
    from recipes import world_model

    with pytest.raises(SystemExit, match="0"):
        world_model.main(["--help"])
    shown = capsys.readouterr().out
    assert world_model.__doc__.strip() in shown and re.search(r"--action_size .*\(required\)", shown)


def test_schedule_and_ema_flags_reach_the_loop(train):
    more = "--max_train_steps 4 --lr_warmup_steps 0 --lr_scheduler"
    assert column(train(f"{more} polynomial --lr_power 2 --lr_scheduler_args lr_end=0"), "lr")[2] == 0.25e-3
    assert column(train(f"{more} cosine_with_restarts --lr_num_cycles 2"), "lr")[2] == 1e-3
    for ema, decay in (("--ema_decay 0.25 --ema_power 0", 0.25), ("--ema_power 2 --ema_inv_gamma 4", 1 - 1.25**-2)):
        out = train(f"--use_ema {ema} --checkpointing_steps 1")
        first, second, average = weights(out / "checkpoint-1"), weights(out), weights(out / "ema")
        share = 1 if "gamma" in ema else 1 - decay  # of the first step's weights in the average after it; B began at 0
        for name in (name for name in average if "lora_B" in name):
            torch.testing.assert_close(average[name], decay * share * first[name] + (1 - decay) * second[name])


def test_defaults_follow_the_model_and_the_optimizer(model, capsys):
    def settings(kind, more="", sharded=False):
        return read_settings(f"--pretrained_model_name_or_path {model(kind)} --data_root . {more}".split(), sharded)[0]

    args = settings("1.5-5B")
    assert (args.max_num_frames, args.height, args.width, args.fps) == (81, 768, 1360, 16)
    assert (args.rank, args.lora_alpha, args.learning_rate, args.mixed_precision) == (128, 128, 1e-4, "no")
    assert settings("5b", sharded=True).learning_rate == 1e-5
    on_gpu = [
        settings(kind, "--dry_run", sharded).mixed_precision for kind, sharded in (("2b", 0), ("2b", 1), ("5b", 0))
    ]
    assert on_gpu == ["fp16", "bf16", "bf16"]
    args = settings("5b", "--optimizer Prodigy --prodigy_decouple --prodigy_safeguard_warmup --beta3 0.5")
    group = optimizer_for(args, [torch.zeros(1, requires_grad=True)]).param_groups[0]
    wanted = {"lr": 1, "decouple": True, "use_bias_correction": False, "safeguard_warmup": True, "beta3": 0.5}
    assert {key: group[key] for key in wanted} == wanted
    settings("5b", "--optimizer prodigy --learning_rate 1e-4")
    assert "try 1.0" in capsys.readouterr().err


def test_the_saved_config_repeats_the_run_and_holds_no_token(train, tmp_path):

    more = "--scale_lr --train_batch_size 2 --id_token no --optimizer_args betas=[0.5,0.6] eps=1e-7 amsgrad=true"
    more += " --no-stratified --random_flip --video_resolution_buckets 9x32x32 --hub_token hf_secret"
    out = train(more)
    train_cogvideox_lora.main(["--config", out / "config.yaml", "--output_dir", tmp_path / "again"])
    assert identical(weights(tmp_path / "again"), weights(out))
    first, second = (yaml.safe_load((folder / "config.yaml").read_text()) for folder in (out, tmp_path / "again"))
    assert first | {"output_dir": ""} == second | {"output_dir": ""}
    assert not any(b"hf_secret" in path.read_bytes() for path in out.rglob("*") if path.is_file())


@pytest.mark.parametrize("origin", ["auto", "a resumed run", "an adapter"])
def test_the_saved_config_repeats_a_run_that_derived_a_list(origin, train, tmp_path):
    if origin == "auto":
        out = train("--frame_schedule auto")
    elif origin == "a resumed run":
        out = train("--resume_from_checkpoint latest", out=train("--frame_schedule 1:0.9 --stop_at_step 1"))
    else:
        out = train(f"--init_lora {train('--target_modules to_q ff.net.2')}")
    train_cogvideox_lora.main(["--config", out / "config.yaml", "--output_dir", tmp_path / "again"])
    assert identical(weights(tmp_path / "again"), weights(out))


def test_yaml_and_toml_agree_and_the_command_line_wins(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "learning-rate: 1e-4\nmixed_precision: no\nuse_ema: yes\nrank: 010\nuse_8bit: true"
    )
    (tmp_path / "a.toml").write_text(
        'learning_rate = 1e-4\nmixed_precision = "no"\nuse_ema = true\nrank = 10\nuse_8bit = true'
    )
    for name in ("a.yaml", "a.toml"):
        args = parse_flags(["--config", tmp_path / name], False)
        assert (args.learning_rate, args.mixed_precision, args.rank, args.use_8bit_adam) == (1e-4, "no", 10, True)
        args = parse_flags(["--rank", "2", "--config", tmp_path / name, "--no-use_ema"], False)
        assert (args.rank, args.use_ema) == (2, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "did you mean learning_rate"),
        ("rank: many", "a.yaml: argument --rank"),
        ("rank: 1\nrank: 2", "rank is given twice"),
        ("use_ema: maybe", "is a switch"),
        ("rank: [1, 2]", "takes one value"),
        ("a: &a [1]\nb: *a", "no aliases"),
        ("a: " + "[" * 5000, "levels of nesting"),
        ("#" * 300_000, "limit"),
        ("seed: 1\nhub_token: hf_secret: x", r"line 2: not YAML \([^()]*quotes around the value\)$"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_configs(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        parse_flags(["--config", tmp_path / "a.yaml"], False)


@pytest.mark.parametrize(
    ("name", "kind"), [("lora-fast", "5b"), ("lora-5b-24gb", "5b"), ("lora-1.5-i2v", "1.5-5B-I2V"), ("full-5b", "5b")]
)
def test_the_examples_run(name, kind, train, clips):
    images = f"--validation_images {clips}/videos/000.mp4" * ("I2V" in kind)
    out = train(
        f"--config {ROOT}/examples/{name}.yaml --validation_prompt a --num_inference_steps 1 {images}",
        kind,
        fsdp="full" in name,
    )
    assert column(out, "step") == [1, 2] and list(out.glob("samples/*.mp4"))


def test_a_command_line_for_diffusers_script_runs(model, clips, tmp_path):

    (tmp_path / "table").mkdir()
    (tmp_path / "table/metadata.csv").write_text('words,clip\n"""a cat""","""000.mp4"""\n"""a dog""","""001.mp4"""\n')
    command = f"""--pretrained_model_name_or_path {model("2b")} --cache_dir {tmp_path} --dataset_name {tmp_path}/table
        --instance_data_root {clips}/videos --caption_column words --video_column clip --id_token ZX --seed 42
        --validation_prompt "ZX a cat" --validation_prompt_separator ::: --num_validation_videos 1
        --validation_epochs 10
        --rank 64 --lora_alpha 64 --mixed_precision fp16 --output_dir {tmp_path}/out --height 32 --width 48 --fps 8
        --max_num_frames 9 --skip_frames_start 0 --skip_frames_end 0 --train_batch_size 1 --num_train_epochs 2
        --checkpointing_steps 1000 --gradient_accumulation_steps 1 --learning_rate 1e-3 --lr_warmup_steps 200
        --lr_scheduler cosine_with_restarts --lr_num_cycles 1 --enable_slicing --enable_tiling --optimizer Adam
        --adam_beta1 0.9 --adam_beta2 0.95 --max_grad_norm 1.0 --allow_tf32 --use_dynamic_cfg
        --latent_cache_dir {tmp_path}/cache --num_inference_steps 2"""
    train_cogvideox_lora.main(shlex.split(command))
    assert column(tmp_path / "out", "lr") == pytest.approx([0, 5e-6, 1e-5, 1.5e-5])
