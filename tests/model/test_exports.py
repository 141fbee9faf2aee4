"""Each export, loaded as its consumer loads it, against the trained model."""

import hashlib
import http.server
import json
import threading
from functools import partial

import diffusers
import pytest
import torch
from helpers import CPU, adapted, error, identical, weights
from peft import PeftModel
from safetensors.torch import load_file, save_file

import export
import sample
from benchmark import random_batch
from common.checkpointing import LORA_FILES, read_plain_state, read_weights, write_weights
from tools.tiny import TINY_SHAPE
from trainer.errors import UserError
from trainer.files.video import read_frames, read_picture, scan_video, to_pil, write_video
from trainer.files.weights import read_metadata
from trainer.model.cogvideox import make_inputs
from trainer.model.finding import open_base
from trainer.model.loading import load_transformer

TEXT_LENGTH = 226  # the stock pipelines' default
TARGETS = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")
ALL = f"--lora_formats peft kohya comfyui --target_modules {' '.join(TARGETS)} --learning_rate 2e-2"
RENAMED = ["q", "k", "v", "attn_out", "ff_proj", "ff_out"]


def merged(base, path):
    """What kohya's and ComfyUI's loaders do: add alpha / rank x up x down to the weight that the key names."""
    model, tensors = load_transformer(base, torch.float32), load_file(path)
    for i, block in enumerate(model.transformer_blocks):
        for target, renamed in zip(TARGETS, RENAMED):
            name = target if target.startswith("ff") else f"attn1.{target}"
            if "kohya" in path.name:
                key, sides = f"lora_unet_transformer_blocks_{i}_{name.replace('.', '_')}", ("down", "up")
            else:
                key, sides = f"diffusion_model.blocks.{i}.{renamed}", "AB"
            down, up = (tensors.pop(f"{key}.lora_{side}.weight") for side in sides)
            block.get_submodule(name).weight += tensors.pop(f"{key}.alpha") / len(down) * up @ down
    assert not tensors
    return model


@pytest.mark.parametrize("alpha", [2, 4, 8])
def test_each_format_reproduces_the_trained_model(alpha, train, model, tmp_path):
    out, base = train(f"{ALL} --lora_alpha {alpha}", "1.5-5B"), open_base(str(model("1.5-5B")))
    inputs, _ = make_inputs(base, random_batch(base, TINY_SHAPE), CPU, torch.float32)
    trained = adapted(base, stock=True, targets=TARGETS, alpha=alpha)
    assert not trained.load_state_dict(read_plain_state(out / "checkpoint-2")["weights"], strict=False).unexpected_keys

    def through_pipeline(source):
        pipeline = diffusers.CogVideoXPipeline.from_pretrained(model("1.5-5B"))
        pipeline.load_lora_weights(source)
        return pipeline.transformer

    save_file(weights(out), tmp_path / "bare.safetensors")
    loaded = {
        "diffusers": through_pipeline(out),
        "checkpoint": through_pipeline(out / "checkpoint-2"),
        "no metadata": through_pipeline(tmp_path / "bare.safetensors"),
        "dict": through_pipeline(weights(out)),
        "peft": PeftModel.from_pretrained(load_transformer(base, torch.float32), out / "peft"),
        "kohya": merged(base, out / "kohya.safetensors"),
        "comfyui": merged(base, out / "comfyui.safetensors"),
    }
    expected, plain = ({"out": m(**inputs).sample} for m in (trained, load_transformer(base, torch.float32)))
    for name, transformer in loaded.items():
        assert error({"out": transformer(**inputs).sample}, expected, origin=plain) < 1e-3, name
    header = json.loads(read_metadata(out / LORA_FILES["diffusers"])["lora_adapter_metadata"])
    assert set(header) == {"transformer.r", "transformer.lora_alpha", "transformer.target_modules"}


def test_init_lora_reads_every_format_at_its_strength(train, tmp_path):
    train = partial(train, kind="1.5-5B")
    first = train(f"{ALL} --lora_alpha 8")
    other = {
        k.replace("transformer.", "diffusion_model.", 1): v / (2 if "lora_B" in k else 1)
        for k, v in weights(first).items()
    }
    other |= {key.replace("lora_A.weight", "alpha"): torch.tensor(8.0) for key in other if "lora_A" in key}
    save_file(other, tmp_path / "other.safetensors")
    for source in [*(first / name for name in LORA_FILES.values()), first / "peft", tmp_path / "other.safetensors"]:
        again = train(f"{ALL} --init_lora {source} --lora_alpha 2 --learning_rate 1e-30 --max_train_steps 1")
        assert error(weights(again), weights(first)) < 1e-6, source
    with pytest.raises(UserError, match="no name for proj_out"):
        train("--target_modules proj_out --lora_formats comfyui")
    with pytest.raises(UserError, match="pass --rank 4"):
        train(f"{ALL} --init_lora {first} --rank 8")
    with pytest.raises(UserError, match="ff.net.*--target_modules"):
        train(f"--init_lora {first} --target_modules to_q to_k to_v to_out.0")


def test_init_lora_checks_a_download(train):
    first = train()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=first)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{LORA_FILES['diffusers']}"
        digest = hashlib.sha256((first / LORA_FILES["diffusers"]).read_bytes()).hexdigest()
        again = train(f"--init_lora {url}#sha256={digest} --learning_rate 1e-30")
        with pytest.raises(UserError, match=f"has sha256 {digest}"):
            train(f"--init_lora {url}#sha256={'0' * 64}")
        server.shutdown()
    assert error(weights(again), weights(first)) < 1e-6


@pytest.mark.parametrize(("fsdp", "more"), [(False, ""), (True, "--rank 4"), (True, "")])
def test_a_checkpoint_exports_what_the_run_did(fsdp, more, train, tmp_path):
    out = train(f"--use_ema --ema_decay 0.5 --save_dtype bf16 {more}", "5b-I2V", fsdp=fsdp)
    export.main(["--checkpoint", str(out / "checkpoint-2"), "--output_dir", str(tmp_path / "later")])
    assert identical(weights(tmp_path / "later"), weights(out))
    assert identical(weights(tmp_path / "later/ema"), weights(out / "ema"))
    assert {tensor.dtype for tensor in weights(out).values()} == {torch.bfloat16}
    assert not identical(weights(out), weights(out / "ema"))


def test_shards_with_an_index_load_in_diffusers_and_here(model, tmp_path):
    base = open_base(str(model("5b-I2V")))
    state = load_transformer(base, torch.float32).state_dict()
    write_weights(tmp_path, state, base.transformer, torch.float32, max_shard_size="2MB")
    assert len(list(tmp_path.glob("*-of-*.safetensors"))) > 2
    assert identical(diffusers.CogVideoXTransformer3DModel.from_pretrained(tmp_path).state_dict(), state)
    assert identical(read_weights(tmp_path), state)
    (tmp_path / "zero").mkdir()
    torch.save({"module": state}, tmp_path / "zero/mp_rank_00_model_states.pt")
    assert identical(read_weights(tmp_path / "zero"), state)


def frames_of(path):
    scan = scan_video(path)
    return read_frames(path, range(len(scan.times)), (scan.height, scan.width)).float()


@pytest.mark.parametrize(("kind", "fsdp"), [("2b", False), ("1.5-5B-I2V", False), ("5b-I2V", True)])
def test_sample_writes_what_the_stock_pipeline_makes(kind, fsdp, train, model, clips, tmp_path, monkeypatch):
    out = train("--learning_rate 2e-2" + " --lora_formats kohya" * (not fsdp), kind, fsdp=fsdp)
    written, real = [], write_video
    monkeypatch.setattr("trainer.sampling.sampler.write_video", lambda *args: written.append(args[1]) or real(*args))
    image = to_pil(read_picture(clips / "videos/000.mp4", 32, 48)[0])
    image.save(tmp_path / "first.png")
    command = f"--pretrained_model_name_or_path {model(kind)} --prompt cat --num_inference_steps 3 --seed 5"
    command += f" --transformer {out}" if fsdp else f" --lora {out}/kohya.safetensors --lora_scale 0.5"
    command += f" --output {tmp_path}/a.mp4" + f" --image {tmp_path}/first.png" * ("I2V" in kind)
    sample.main(command.split())

    tuned = {"transformer": diffusers.CogVideoXTransformer3DModel.from_pretrained(out / "transformer")} if fsdp else {}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model(kind), **tuned)
    options = {"image": image} if "I2V" in kind else {}
    if not fsdp:
        pipeline.load_lora_weights(out)
        options["attention_kwargs"] = {"scale": 0.5}
    options |= {"num_frames": 9, "height": 32, "width": 48, "generator": torch.Generator().manual_seed(5)}
    expected = pipeline(prompt="cat", num_inference_steps=3, output_type="pt", **options).frames[0] * 255
    assert (written[0] - expected).abs().max() < 1
    assert frames_of(tmp_path / "a.mp4").shape == (9, 3, 32, 48)


def test_the_image_scale_is_recorded_and_used_when_sampling(train, model, clips, tmp_path):
    out, usual = train("--image_latent_scale 1", "1.5-5B-I2V"), train("", "1.5-5B-I2V")
    assert not identical(weights(out), weights(usual))
    command = f"--pretrained_model_name_or_path {model('1.5-5B-I2V')} --prompt cat --num_inference_steps 2 --lora {out}"
    command += f" --image {clips}/videos/000.mp4 --height 64 --width 32"  # portrait, which the stock tables lack
    for name, more in (("recorded", ""), ("one", "--image_latent_scale 1"), ("two", "--image_latent_scale 2")):
        sample.main(f"{command} --output {tmp_path}/{name}.mp4 {more}".split())
    recorded, one, two = (frames_of(tmp_path / f"{name}.mp4") for name in ("recorded", "one", "two"))
    assert torch.equal(recorded, one) and not torch.equal(recorded, two)
