"""train_minimal.py against the full script, on one process and on two, and alone with common/."""

import re
import runpy
import shutil
import sys
import warnings

import av
import diffusers
import pytest
import reels
import torch
from helpers import ROOT, error, identical, launch, python, weights

import sample
import train_cogvideox_lora
from tools.tiny import moving_square
from trainer.errors import UserError
from trainer.files.video import scan_video, write_video
from trainer.run.folder import claim_folder

KINDS = ["2b", "5b", "1.5-5B"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Clips of other sizes and frame rates than training takes: long, turned, and untagged HD."""
    folder = tmp_path_factory.mktemp("minimal")
    write_video(folder / "a.mp4", moving_square("red", "left"), 8)
    reels.write(folder / "b.mkv", reels.shot(0, 2, (70, 90), speed=2))
    reels.write(folder / "short.mp4", reels.shot(1, 1.1, (40, 100), speed=2))
    reels.write(folder / "more/hd.mp4", reels.shot(2, 1, (600, 640), speed=20))
    with av.open(folder / "b.mkv") as source, av.open(folder / "turned.mp4", "w") as turned:
        stream = turned.add_stream_from_template(source.streams.video[0])
        stream.set_display_rotation(90)
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                turned.mux(packet)
    for index, path in enumerate(sorted(folder.rglob("*.m??"))):
        path.with_suffix(".txt").write_text(f"clip\nnumber {index}\n")
    return folder


@pytest.fixture
def command(model, data, tmp_path):
    def make(out, more="", kind="5b"):
        text = f"--pretrained_model_name_or_path {model(kind)} --data_root {data} --output_dir {tmp_path / out}"
        text += " --max_num_frames 9 --height 32 --width 48 --fps 8 --rank 4 --learning_rate 1e-3 --seed 3"
        return f"{text} --max_train_steps 4 --train_batch_size 2 --ema_decay 0.5 {more}".split()

    return make


@pytest.fixture
def minimal(command, monkeypatch, tmp_path):
    def run(out, more="", kind="5b"):
        monkeypatch.setattr(sys, "argv", ["train_minimal.py", *command(out, more, kind)])
        runpy.run_path(ROOT / "train_minimal.py")
        return tmp_path / out

    return run


@pytest.fixture
def full(command, tmp_path):
    def run(more="", kind="5b"):
        out = f"full-{kind}"
        train_cogvideox_lora.main(command(out, f"--use_ema --latent_cache_dir {tmp_path}/cache {more}", kind))
        return tmp_path / out

    return run


def assert_same_adapter(ours, theirs):
    """B starts at zero, so all of it was learned."""
    for part in ("", "ema"):
        found, expected = weights(ours / part), weights(theirs / part)
        assert error(found, expected) < 1e-5
        learned = [name for name in expected if "lora_B" in name]
        assert error({name: found[name] for name in learned}, {name: expected[name] for name in learned}) < 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_one_process_gives_the_full_scripts_weights(kind, minimal, full):
    assert_same_adapter(minimal("out", kind=kind), full(kind=kind))


def test_two_processes_give_the_full_scripts_weights(command, full, tmp_path):
    jobs = [["minimal", command(kind, "--train_batch_size 1", kind)] for kind in KINDS]
    result = launch(2, jobs, tmp_path)
    assert result.returncode == 0, result.stderr
    for kind in KINDS:
        assert_same_adapter(tmp_path / kind, full(kind=kind))


def test_the_toolbox_flags_mean_what_they_mean_in_the_full_script(minimal, full):
    more = "--lr_scheduler cosine --timestep_sampler cosine_interpolated"
    more += " --max_train_steps 20 --ema_decay 0.999"  # so that both warm up
    assert_same_adapter(minimal("out", more), full(more))


def test_a_resume_is_exact(minimal):
    straight = minimal("straight")
    minimal("resumed", "--max_train_steps 1")
    resumed = minimal("resumed")
    assert identical(weights(resumed), weights(straight))
    assert identical(weights(resumed / "ema"), weights(straight / "ema"))


def test_it_trains_beside_common_alone_and_the_stock_pipeline_loads_the_result(command, model, tmp_path):
    shutil.copytree(ROOT / "common", tmp_path / "alone/common")
    shutil.copy(ROOT / "train_minimal.py", tmp_path / "alone")
    result = python("train_minimal.py", *command("out"), cwd=tmp_path / "alone")
    assert result.returncode == 0, result.stderr
    pipe = diffusers.CogVideoXPipeline.from_pretrained(model())
    layer = pipe.transformer.transformer_blocks[0].attn1
    before = layer.to_q.weight.clone()
    pipe.load_lora_weights(tmp_path / "out")
    pipe.fuse_lora()
    saved = weights(tmp_path / "out")
    down, up = (saved[f"transformer.transformer_blocks.0.attn1.to_q.lora_{side}.weight"] for side in "AB")
    assert (up @ down).abs().max() > 1e-4
    torch.testing.assert_close(layer.to_q.weight - before, up @ down, atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    "more, kind, reason",
    [
        ("--height 40", "5b", "multiples of 16"),
        ("--rank 0", "5b", "--rank cannot be 0"),
        ("--max_num_frames 17", "5b", "a.mp4 .* 1.0 s are too short"),
        ("--data_root nowhere", "5b", "no mp4"),
        ("", "5b-I2V", "text-to-video"),
    ],
)
def test_bad_input_ends_with_status_2(more, kind, reason, minimal, capsys):
    with pytest.raises(SystemExit, match="2"):
        minimal("out", more, kind)
    assert re.search(reason, capsys.readouterr().err)


def test_a_second_run_into_one_folder_is_refused(minimal, tmp_path, capsys, no_weights):
    with claim_folder(tmp_path / "out"), pytest.raises(SystemExit, match="2"):
        minimal("out")
    assert "another run is writing" in capsys.readouterr().err


def test_a_longer_run_keeps_the_finished_export_which_names_no_path(minimal, model):
    out = minimal("out", "--max_train_steps 1")
    finished = [weights(out / part) for part in ("", "ema")]
    minimal("out", "--max_train_steps 4 --checkpointing_steps 1")
    assert all(identical(weights(out / "export-1" / part), own) for part, own in zip(("", "ema"), finished))
    assert str(model()).encode() not in (out / "pytorch_lora_weights.safetensors").read_bytes()


def test_another_runs_folder_is_left_alone(minimal, capsys):
    out = minimal("out", "--max_train_steps 1")
    before = weights(out)
    with pytest.raises(SystemExit):
        minimal("out", "--seed 4")
    assert "another --seed" in capsys.readouterr().err
    assert identical(weights(out), before)


def test_a_checkpoint_samples_at_the_trained_size_and_the_full_script_names_its_writer(minimal, full, model, tmp_path):
    out = minimal("full-5b", "--height 48 --fps 10 --max_train_steps 1")
    flags = f"--prompt a --num_inference_steps 1 --output {tmp_path}/a.mp4"
    sample.main([*flags.split(), "--lora", out / "checkpoint-1"])
    scan = scan_video(tmp_path / "a.mp4")
    assert (scan.height, scan.times[1]) == (48, 0.1)
    with pytest.raises(UserError, match="train_minimal.py"):
        full("--resume_from_checkpoint latest")


def test_a_damaged_checkpoint_ends_with_status_2(minimal):
    out = minimal("out", "--max_train_steps 1")
    (out / "checkpoint-1/state.pt").write_bytes(b"")
    with pytest.raises(SystemExit, match="2"):
        minimal("out")


def remux(source, target, change):
    with av.open(source) as old, av.open(target, "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        change(stream)
        for packet in filter(lambda packet: packet.size, old.demux(video=0)):
            packet.stream = stream
            new.mux(packet)


def add_hdr(folder):
    with av.open(folder / "new.mp4", "w") as container:
        stream = container.add_stream("libx264", 8)
        stream.width, stream.height, stream.codec_context.color_trc = 48, 32, 18
        for pixels in reels.shot(0, 0.5, (32, 48)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.copy(), "rgb24")))
        container.mux(stream.encode())


SPOILERS = {
    "hdr": add_hdr,
    "mirrored": lambda f: remux(f / "a.mp4", f / "new.mp4", lambda s: s.set_display_rotation(0, hflip=True)),
    "short": lambda folder: reels.write(folder / "new.mp4", reels.shot(0, 0.6, (32, 48))),
    "as many frames by chance": lambda folder: reels.write(folder / "new.mp4", reels.shot(0, 0.36, (32, 48))),
    "photo": lambda folder: (folder / "new.jpg").touch(),
    "camcorder": lambda folder: (folder / "new.MTS").touch(),
    "table": lambda folder: (folder / "metadata.csv").touch(),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_what_it_would_get_wrong_is_refused_before_any_weights_load(name, minimal, data, tmp_path, capsys, no_weights):
    folder = shutil.copytree(data, tmp_path / "data")
    SPOILERS[name](folder)
    (folder / "new.txt").write_text("a caption")
    with pytest.raises(SystemExit, match="2"):
        minimal("out", f"--data_root {folder}")
    assert re.search(r"(new\.|metadata).*train_cogvideox_lora.py", capsys.readouterr().err)


@pytest.mark.parametrize("fault", ["caption", "folder", "another trainer"])
def test_a_fault_is_found_before_any_weights_load(fault, minimal, data, tmp_path, no_weights):
    folder = shutil.copytree(data, tmp_path / "data")
    {
        "caption": (folder / "turned.txt").unlink,
        "folder": (tmp_path / "out").touch,
        "another trainer": lambda: (tmp_path / "out/checkpoint-4").mkdir(parents=True),
    }[fault]()
    with pytest.raises(SystemExit, match="2"):
        minimal("out", f"--data_root {folder}")


@pytest.mark.parametrize("change", ["caption", "clip"])
def test_a_resume_on_other_data_of_the_same_names_is_refused(change, minimal, data, tmp_path, capsys):
    folder = shutil.copytree(data, tmp_path / "data")
    minimal("out", f"--data_root {folder} --max_train_steps 1")
    if change == "caption":
        (folder / "a.txt").write_text("corrected")
    else:
        write_video(folder / "a.mp4", moving_square("blue", "left"), 8)
    with pytest.raises(SystemExit, match="2"):
        minimal("out", f"--data_root {folder} --max_train_steps 1")
    assert "other clips or captions" in capsys.readouterr().err


@pytest.mark.parametrize("reason", ["bf16", "driver"])
def test_a_gpu_that_it_cannot_use_is_refused(reason, minimal, monkeypatch, capsys, no_weights):
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: reason == "bf16" or bool(warnings.warn("too old", stacklevel=1))
    )
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    monkeypatch.setattr("common.device.describe_device", str)
    with pytest.raises(SystemExit, match="2"):
        minimal("out")
    assert reason in capsys.readouterr().err


def test_only_kept_frames_are_converted_and_old_checkpoints_go(minimal, tmp_path, monkeypatch):
    reels.write(tmp_path / "data/a.mp4", reels.shot(0, 3, (32, 48)))
    (tmp_path / "data/a.txt").write_text("a pan")
    resized, real = [], torch.nn.functional.interpolate
    monkeypatch.setattr(
        "torch.nn.functional.interpolate", lambda x, *a, **k: resized.append(x.dtype) or real(x, *a, **k)
    )
    out = minimal("out", f"--data_root {tmp_path}/data --checkpointing_steps 1")
    assert resized.count(torch.uint8) == 9
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]


def test_help_does_not_import_diffusers():
    result = python("-X", "importtime", "train_minimal.py", "--help")
    assert "--data_root" in result.stdout and not re.search(r"\| +diffusers$", result.stderr, re.M)
