"""Every parallel mode against one process. The jobs of each world size share one launch."""

import shutil
import sys
import time

import diffusers
import pytest
import torch
import torch.distributed as dist
from helpers import column, error, identical, launch, weights
from reels import time_coded
from safetensors.torch import load_file
from worker import with_rows

import sample
from common.checkpointing import list_checkpoints, verify_checkpoint
from tools import tiny
from trainer.files.video import read_frames, write_video

pytestmark = pytest.mark.usefixtures("short_evals")
KINDS = ("2b", "5b-I2V", "1.5-5B-I2V")
# A large epsilon keeps Adam from blowing rounding up where the true gradient is zero.
COMMON = "--max_train_steps 3 --epsilon 1e-5 --lr_scheduler linear --lr_warmup_steps 0 --caption_dropout_p 0.3"
COMMON += " --max_grad_norm 0.1 --use_ema --ema_decay 0.5 --checkpointing_steps 1"
LORA = "--rank 4 --lora_alpha 8"
ODD = "--video_resolution_buckets 9x48x48"  # 27 video tokens
WATCHED = "--eval_steps 3 --validation_prompt a:::b:::c --num_inference_steps 2"
CONTROLS = "--controls {one}/../pairs --masks {one}/../pairs --random_flip --eval_steps 3"
LAST_FRAME = "--last_frame 0.6 --masks {one}/../pairs --unmasked_weight 0.1"
FOOTAGE = "--data_root {one}/../footage --windows 0 --auto_buckets --caption_variants --repeats a*=2"
FOOTAGE += " --class_data_dir {one} --class_share 0.4 --frame_schedule 2:0.7"
ON_HOST = "--recompute selective --offload_activations"
SEVERAL = ["--prompt", "a", "--seed", 1, 2, 3, "--num_inference_steps", 1]
SAVING_ONCE = "--checkpointing_steps 9"  # a sharded save takes longer than a step
LOW_BIT = "--optimizer adamw-ao-8bit"

# name: (script, kind, flags for all, flags for the launch, flags for the one process)
TWO = {
    "ddp": ("lora", "5b", f"{LORA} {WATCHED}", "--train_batch_size 2", "--train_batch_size 4"),
    "ddp-accumulating": ("lora", "5b", LORA, "--gradient_accumulation_steps 2", "--gradient_accumulation_steps 4"),
    "ddp-one-clip": ("lora", "5b", f"{LORA} --data_root {{one}}", "", "--train_batch_size 2"),
    **{f"fsdp-{kind}": ("fsdp", kind, "", "", "--train_batch_size 2") for kind in KINDS},
    **{f"context-{kind}": ("fsdp", kind, ODD * (kind == "2b"), "--context_parallel 2", "") for kind in KINDS},
    "fsdp-watched": ("fsdp", "5b", WATCHED, "--recompute full --cpu_offload", "--train_batch_size 2"),
    "context-watched": ("fsdp", "5b", f"{WATCHED} {ODD}", "--context_parallel 2 --recompute selective", ""),
    "fsdp-adapter": ("fsdp", "5b", LORA, "--gradient_accumulation_steps 2", "--train_batch_size 4"),
    "ddp-controls": ("lora", "5b", f"{LORA} {CONTROLS}", "", "--train_batch_size 2"),
    "ddp-footage": ("lora", "5b", f"{LORA} {FOOTAGE}", "", "--train_batch_size 2"),
    "ddp-last-frame": ("lora", "5b-I2V", f"{LORA} {LAST_FRAME}", "", "--train_batch_size 2"),
    "fsdp-controls": ("fsdp", "2b", CONTROLS, ON_HOST, "--train_batch_size 2"),
    "fsdp-adapter-controls": ("fsdp", "5b", f"{LORA} {CONTROLS}", ON_HOST, "--train_batch_size 2"),
    "fsdp-last-frame": ("fsdp", "1.5-5B-I2V", LAST_FRAME, "", "--train_batch_size 2"),
    "context-controls": ("fsdp", "1.5-5B", CONTROLS, f"--context_parallel 2 {ON_HOST}", ""),
    "context-last-frame": ("fsdp", "5b-I2V", LAST_FRAME, "--context_parallel 2", ""),
    "context-frames": ("fsdp", "5b", f"{ODD} --frame_schedule 1:0.3 2:0.7", "--context_parallel 2", ""),
    "ddp-muon": ("lora", "5b", f"{LORA} {CONTROLS} --optimizer muon", "", "--train_batch_size 2"),
    "fsdp-adapter-muon": ("fsdp", "5b", f"--rank 3 {CONTROLS} --optimizer muon", "", "--train_batch_size 2"),
    "fsdp-low-bit": ("fsdp", "5b", LOW_BIT, "", "--train_batch_size 2"),
}
FOUR = {
    "hsdp": ("fsdp", "1.5-5B-I2V", "", "--dp_replicate 2", "--train_batch_size 4"),
    "fsdp-and-context": ("fsdp", "5b", f"{WATCHED} {ODD}", "--context_parallel 2", "--train_batch_size 2"),
    "context-uneven-heads": ("fsdp", "5b", "--train_batch_size 2", "--context_parallel 4 --recompute full", ""),
}
RESUMED = {"ddp": "ddp-resumed", "fsdp-2b": "fsdp-resumed", "fsdp-low-bit": "low-bit-resumed"}
RESUMED |= {"ddp-last-frame": "last-frame-resumed", "fsdp-controls": "controls-resumed"}
RESUMED |= {name: f"{name}-resumed" for name in ("fsdp-adapter-muon", "context-controls", "context-last-frame")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    tiny.make_clips(folder / "one", 1)
    time_coded(folder / "footage/a.mp4", [index / 25 for index in range(150)], (64, 96))
    rows = 'a.mp4,0.5,3,,"one\ntwo"\na.mp4,3,6,32:48:8:8,three\n'
    (folder / "footage/metadata.csv").write_text(f"file_name,start_seconds,end_seconds,crop,caption\n{rows}")
    for index in range(5):
        write_video(folder / f"pairs/{index:03}.mp4", tiny.moving_square("yellow", "left", level=index / 4), 8)
    return folder


@pytest.fixture(scope="module")
def job(flags, folder):
    def make(name, out=None, more=""):
        script, kind, shared, launched, _ = (TWO | FOUR)[name]
        text = f"{COMMON} {shared} {launched} --latent_cache_dir {folder}/cache {more}".format(one=folder / "one")
        return [script, flags(folder / (out or name), text, kind)]

    return make


@pytest.fixture(scope="module")
def two(job, folder):
    """The launch ends in a kill during a save."""
    jobs = [job(name, more="" if name in RESUMED else SAVING_ONCE) for name in TWO]
    jobs += [
        job(name, out, f"--resume_from_checkpoint {folder / name}/checkpoint-1 {SAVING_ONCE}")
        for name, out in RESUMED.items()
    ]
    for name in ("ddp-one-clip", "fsdp-2b"):
        jobs += [[*job(name, f"{name}-{fault}", SAVING_ONCE), fault] for fault in ("nan", "sigterm")]
    for name in ("ddp-accumulating", "fsdp-adapter"):
        resumed = f"--resume_from_checkpoint {folder}/{name}-state/checkpoint-2"
        for out, more in (("state", "--checkpointing_steps 2"), ("state-resumed", resumed)):
            script, words = job(name, f"{name}-{out}", more)
            jobs.append(["state", [script, *words]])
    jobs += [
        [*job("ddp-controls", "nodes", "--cache_only --latent_cache_dir cache"), "two nodes"],
        [*job("fsdp-2b", "apart", "--output_dir apart"), "apart"],
        ["rows", job("fsdp-2b", "rows", "--eval_share 0.00002")[1]],
        ["sample", ["--lora", folder / "ddp", *SEVERAL, "--output", folder / "videos"]],
        [*job("fsdp-2b", "lost", SAVING_ONCE), "unreadable"],
        ["pipeline", folder],
        ["wait", folder],
        ["toolbox", folder],
        ["timeouts", folder],
        [*job("fsdp-2b", "killed", "--checkpoints_total_limit 1"), ["common.checkpointing.save_state", 2]],
    ]
    result = launch(2, jobs, folder)
    assert result.returncode != 0 and (folder / "killed/checkpoint-1").exists(), result.stderr[-5000:]


@pytest.fixture(scope="module")
def four(job, folder):
    """The launch ends in an error on one rank. Returns its result, and when it was over."""
    jobs = [job(name, more=SAVING_ONCE) for name in FOUR]
    result = launch(4, [*jobs, [*job("hsdp", "failing"), "raise"]], folder)
    assert (folder / "failing").exists(), result.stderr[-5000:]
    return result, time.time()


def alone(name, train, folder, more=""):
    script, kind, shared, _, single = (TWO | FOUR)[name]
    # An adapter over the sharded base is held to the other script.
    fsdp = script == "fsdp" and ("resume" in more or not name.startswith("fsdp-adapter"))
    return train(f"{COMMON} {shared} {single} {more}".format(one=folder / "one"), kind, fsdp=fsdp)


def assert_close_runs(ours, expected, model, tolerance=1e-3):
    assert column(ours, "lr") == column(expected, "lr")
    for name in ("loss", "grad_norm", "eval_loss", "eval_loss_ema"):
        assert column(ours, name) == pytest.approx(column(expected, name), rel=tolerance / 10)
    origin = weights(model if (expected / "transformer").exists() else expected / "checkpoint-1")
    name = "patch_embed.proj.weight"
    if name in origin and origin[name].shape != weights(expected)[name].shape:  # widened for a control video
        origin[name] = torch.cat([origin[name], 0 * origin[name]], dim=1)
    for part in ("", "ema"):
        assert error(weights(ours / part), weights(expected / part), origin) < tolerance
    if (expected / "extra_weights.safetensors").exists():
        found = [load_file(out / "extra_weights.safetensors") for out in (ours, expected, expected / "checkpoint-1")]
        assert error(*found) < tolerance


@pytest.mark.parametrize("name", [*TWO, *FOUR])
def test_ranks_give_the_one_process_run(name, request, folder, train, model, eager):
    request.getfixturevalue("two" if name in TWO else "four")
    is_whole = "--rank" not in (TWO | FOUR)[name][2]  # an adapter is measured from its first checkpoint
    expected = alone(name, train, folder, SAVING_ONCE * is_whole)
    # Which tensors are large enough to be quantised depends on their shards.
    assert_close_runs(folder / name, expected, model((TWO | FOUR)[name][1]), 0.03 if "low-bit" in name else 1e-3)
    videos = sorted(path.name for path in expected.glob("samples/*"))
    assert videos == sorted(path.name for path in (folder / name).glob("samples/*"))
    for video in videos:
        ours, theirs = (
            read_frames(out / "samples" / video, [4], (32, 48)).float() for out in (folder / name, expected)
        )
        assert (ours - theirs).abs().mean() < 3


def test_two_ranks_draw_a_datasets_rows_as_one_does(two, job, folder, model):
    with_rows(job("fsdp-2b", "rows-alone", "--eval_share 0.00002 --train_batch_size 2")[1])
    assert_close_runs(folder / "rows", folder / "rows-alone", model("2b"))


def test_two_ranks_sample_each_video_once(two, folder, tmp_path):
    sample.main(["--lora", folder / "ddp", *SEVERAL, "--output", tmp_path])
    shared, alone = ({p.name: p.read_bytes() for p in where.iterdir()} for where in (folder / "videos", tmp_path))
    assert len(shared) == 3 and shared == alone


def test_accumulation_gives_the_batch(train, model):
    runs = (train(f"{COMMON} {LORA} --{flag} 4") for flag in ("gradient_accumulation_steps", "train_batch_size"))
    assert_close_runs(*runs, model())


@pytest.mark.parametrize("name", RESUMED)
def test_a_resume_on_as_many_ranks_is_bit_identical(name, two, folder):
    for part in ("", "ema"):
        assert identical(weights(folder / RESUMED[name] / part), weights(folder / name / part))
    assert column(folder / RESUMED[name], "loss") == column(folder / name, "loss")


@pytest.mark.parametrize("name", RESUMED)
def test_a_resume_from_two_ranks_on_one(name, two, folder, train, model, eager):
    resumed = alone(name, train, folder, f"--resume_from_checkpoint {folder / name}/checkpoint-1")
    assert_close_runs(resumed, folder / name, model(TWO[name][1]), 0.03 if "low-bit" in name else 1e-3)


@pytest.mark.slow
def test_low_bit_state_resumes_on_ranks_that_cut_its_blocks(two, job, folder, model, tmp_path):
    more = f"--resume_from_checkpoint {folder}/fsdp-low-bit/checkpoint-1 --context_parallel 3 --train_batch_size 2"
    result = launch(3, [job("fsdp-low-bit", "three", more)], tmp_path)
    assert result.returncode == 0, result.stderr[-5000:]
    assert_close_runs(folder / "three", folder / "fsdp-low-bit", model(), 0.03)


def test_ranks_wait_for_the_leaders_work(two, folder):
    assert [(folder / f"waited{rank}").read_text() for rank in range(2)] == ["done"] * 2


def test_a_lone_process_under_a_launcher_makes_its_own_group(train, monkeypatch):
    """accelerate's would be NCCL alone, which takes no CPU tensors."""
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr("trainer.apply_ddp", lambda *args: sys.exit(dist.get_backend()))
    with pytest.raises(SystemExit, match="gloo"):
        train()


def test_a_kill_during_a_sharded_save_loses_nothing(two, folder, train, model):
    assert [path.name for path in list_checkpoints(folder / "killed")] == ["checkpoint-1"]
    assert column(folder / "killed", "step") == [1, 2]
    resumed = alone("fsdp-2b", train, folder, f"--resume_from_checkpoint latest --output_dir {folder}/killed")
    assert not resumed.exists()
    assert_close_runs(folder / "killed", folder / "fsdp-2b", model("2b"))


@pytest.mark.parametrize("name", ["ddp-one-clip", "fsdp-2b"])
def test_what_happens_to_one_rank_is_followed_by_all(name, two, folder):
    assert column(folder / f"{name}-nan", "skipped") == [0, 1, 0]
    assert all(tensor.isfinite().all() for tensor in weights(folder / f"{name}-nan").values())
    assert column(folder / f"{name}-sigterm", "step") == [1, 2]
    assert list_checkpoints(folder / f"{name}-sigterm")[-1].name == "checkpoint-2"


def test_an_interleaved_pipeline_steps_saves_and_resumes(two, folder):
    ranks = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    straight, resumed = (ranks[0][key] | ranks[1][key] for key in ("straight", "resumed"))
    assert identical(resumed, straight) and error(straight, ranks[0]["whole"]) < 1e-5


def test_an_error_on_one_rank_ends_them_all(four, folder):
    result, ended = four
    assert result.returncode != 0 and "ZeroDivisionError" in result.stderr
    assert ended - (folder / "failing/metrics.csv").stat().st_mtime < 60  # the group's timeout is longer


@pytest.mark.parametrize("kind", ["2b", "5b-I2V"])
def test_the_sharded_model_starts_as_the_stock_one(kind, train, model):
    """Position tables included, which meta initialisation loses."""
    still = "--learning_rate 1e-30 --max_train_steps 1"
    full, adapter = train(still, kind, fsdp=True), train(still, kind)
    assert column(full, "loss") == pytest.approx(column(adapter, "loss"), rel=1e-6)
    assert error(weights(full), weights(model(kind))) < 1e-12


@pytest.mark.slow
@pytest.mark.parametrize("text_length", [8, 226])
@pytest.mark.parametrize("kind", ["5b", "1.5-5B"])
def test_the_stock_pipeline_samples_the_clip_that_was_learned(kind, text_length, train, folder, tmp_path):
    base = tiny.make_tiny_model(tmp_path / "base", kind, transformer={"max_text_seq_length": text_length})
    more = "--max_train_steps 400 --learning_rate 2e-3 --lr_scheduler cosine --lr_warmup_steps 20 --train_batch_size 8"
    out = train(f"{more} --data_root {folder}/one --pretrained_model_name_or_path {base}", fsdp=True)
    transformer = diffusers.CogVideoXTransformer3DModel.from_pretrained(out, subfolder="transformer")
    pipeline = diffusers.CogVideoXPipeline.from_pretrained(base, transformer=transformer)
    options = {"num_frames": 9, "height": 32, "width": 48, "guidance_scale": 1, "max_sequence_length": text_length}
    sampled = pipeline("a red square moving left", output_type="latent", **options).frames[:, -3:]
    pixels = read_frames(folder / "one/videos/000.mp4", range(9), (32, 48)).transpose(0, 1)[None] / 127.5 - 1
    latent = 0.7 * pipeline.vae.encode(pixels).latent_dist.mean.transpose(1, 2)
    distance = error({"": sampled}, {"": latent})
    print(f"{kind}: the sample is {distance:.1%} from the clip's latent")
    assert distance < 0.25


def test_bf16_at_a_small_rate_moves_as_far_as_fp32(train, model, tmp_path):
    stored = shutil.copytree(model(), tmp_path / "bf16")
    diffusers.CogVideoXTransformer3DModel.from_pretrained(stored / "transformer").bfloat16().save_pretrained(
        tmp_path / "t"
    )
    shutil.copytree(tmp_path / "t", stored / "transformer", dirs_exist_ok=True)
    more = f"--pretrained_model_name_or_path {stored} --learning_rate 1e-6"
    moved = [
        error(weights(train(f"{more} --mixed_precision {precision} --save_dtype fp32", fsdp=True)), weights(stored))
        for precision in ("bf16", "no")
    ]
    assert moved[0] == pytest.approx(moved[1], rel=0.03) and moved[1] > 1e-6
    out = train(f"{more} --export_steps 1 --learning_rate 1e-2", fsdp=True)
    assert {tensor.dtype for tensor in weights(out).values()} == {torch.bfloat16}
    assert identical(weights(out / "export-2"), weights(out)) and weights(out / "export-1")


def test_a_lost_encoding_on_one_rank_is_saved_by_all(two, folder):
    for rank in range(2):
        assert "/no/such/encoding" in (folder / f"lost{rank}.txt").read_text()
    assert [verify_checkpoint(path)["step"] for path in list_checkpoints(folder / "lost")] == [1]


def test_nodes_with_caches_of_their_own_encode_everything_once(two, folder):
    stored = [{path.stem: path.read_bytes() for path in folder.glob(f"node{n}/cache/*/encodings/*/*")} for n in (0, 1)]
    assert stored[0] == stored[1] and len(stored[0]) > 30
    assert sorted((folder / "encoded.txt").read_text().split()) == sorted(stored[0])


def test_nodes_that_do_not_share_the_output_folder_are_refused(two, folder):
    for node in ("node0", "node1"):
        assert "do not see the same apart" in (folder / node / "refusal.txt").read_text()
    assert not list(folder.glob("node*/apart/checkpoint*"))


@pytest.mark.parametrize("name", ["ddp-accumulating", "fsdp-adapter"])
def test_each_ranks_own_state_comes_back_at_a_resume(name, two, folder):
    assert identical(weights(folder / f"{name}-state-resumed"), weights(folder / f"{name}-state"))


def test_the_toolbox_pages_loop_resumes_on_sharded_weights(two, folder):
    for rank in (0, 1):
        result = torch.load(folder / f"toolbox{rank}.pt")
        assert result["first"] == 5 and torch.equal(result["resumed"], result["straight"])


def test_every_group_of_ranks_takes_the_runs_timeout(two, folder):
    assert (folder / "timeouts.json").read_text() == "[77.0, 77.0]"
