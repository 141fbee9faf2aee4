"""The manual's commands, as they stand, on the tiny models and with fewer steps."""

import importlib
import re
import shlex
import shutil

import diffusers
import transformers
from helpers import ROOT, column
from PIL import Image
from reels import barred, shot, write
from safetensors.torch import load_file

from preparation import captioning
from trainer.files.video import scan_video
from trainer.files.weights import read_metadata


def shortened(text, model):
    text = re.sub(r"(_steps:? |checkpoint-)(\d+)", lambda found: f"{found[1]}{-(-int(found[2]) // 1000)}", text)
    return re.sub(r"zai-org/CogVideoX-(\S+)", lambda found: str(model(found[1])), text)


def copy_examples(folder, model):
    (folder / "examples").mkdir(parents=True)
    (folder / "examples/lora-fast.yaml").write_text(shortened((ROOT / "examples/lora-fast.yaml").read_text(), model))


def follow(text, model):
    blocks = "".join(re.findall(r"```bash\n(.*?)```", text, re.S)).replace("\\\n", " ")
    commands = re.findall(r"^python (?:-m )?([\w.]+?)(?:\.py)? (.*)", shortened(blocks, model), re.M)
    for name, flags in commands:
        if "prompt" in flags and "--num_inference_steps" not in flags:
            flags += " --num_inference_steps 1"
        flags += " --max_num_frames 49" * ("train" in name and "footage" in flags)  # as the published model has
        importlib.import_module(name).main(shlex.split(flags))
    return [name for name, _ in commands]


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


def test_the_guide_teaches_a_character_and_then_an_effect_in_one_folder(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    copy_examples(tmp_path, model)
    write(tmp_path / "footage/day.mp4", shot(0, 8, (64, 96)) + barred(shot(1, 2, (48, 96)), 8, 8, 0, 0))
    (tmp_path / "footage/day.txt").write_text("a day out")
    write(tmp_path / "footage/black.mp4", shot(0, 2, (64, 96), gain=0))
    for seed in range(3):
        write(tmp_path / f"footage/{seed}.mp4", shot(10 + seed, 4.2 if seed else 1.7, (64, 96)))
        write(tmp_path / f"effects/{seed}.mp4", shot(20 + seed, 0.6 + seed / 2, (64, 96)))
    Image.fromarray(shot(2, 0.04, (96, 64))[0]).save("footage/photo.jpg")
    Image.fromarray(shot(3, 0.04, (64, 96))[0]).save("cake.jpg")
    monkeypatch.setattr(captioning, "load_captioner", lambda name: lambda *seen: "a pattern drifts.")
    monkeypatch.setattr(captioning, "_token_counter", lambda: len)
    character, effect = ((ROOT / f"docs/{name}.md").read_text() for name in ("first-lora", "effects"))

    # The guide has its one training command run with each of two additions first.
    training = re.search(r"```bash\npython train.*?(?=\n```)", character, re.S)[0]
    trials = [f"{training} {flags}\n```" for flags in re.findall(r"^- To see.*?add `(.*?)`", character, re.M)]
    commands = follow(character.replace(training, "".join([*trials, training])), model)
    assert commands == ["prepare", *["train_cogvideox_lora"] * 3, "sample", "export"]
    assert (tmp_path / "footage-lora/data_report.html").exists()
    assert column(tmp_path / "footage-lora", "step") == [1, 2] and scan_video(tmp_path / "compare.mp4").width == 3 * 212
    (exported,) = re.findall(r"`(finished/\S+)`", character)
    assert read_metadata(tmp_path / exported)["trigger"] == "zxq"
    assert load_file(exported)["transformer.transformer_blocks.0.attn1.to_q.lora_B.weight"].any()
    first = [tmp_path / name for name in ("footage", "footage-lora", "finished")]
    before = contents(*first)

    assert follow(effect, model) == ["prepare", "train_cogvideox_lora", "sample"]
    assert len(list(tmp_path.glob("melting/*.mp4"))) == 2 and contents(*first) == before
    printed = capsys.readouterr()
    assert re.findall("warning: .*", printed.err) == []
    assert re.findall(r"^python train.*--output_dir (\S+).*--eval_share", printed.out, re.M) == [
        "footage-lora",
        "effects-lora",
    ]


def test_a_cache_that_was_made_on_another_machine_needs_no_encoder(train, model, clips, tmp_path, monkeypatch):
    train(f"--cache_only --mixed_precision bf16 --latent_cache_dir {tmp_path}/home")
    for source, name in ((tmp_path / "home", "cache"), (model(), "model"), (clips, "clips")):
        shutil.copytree(source, tmp_path / name, copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(diffusers.AutoencoderKLCogVideoX, "encode", None)
    monkeypatch.setattr(transformers.T5EncoderModel, "forward", None)
    out = train(
        "--mixed_precision bf16 --latent_cache_dir cache --pretrained_model_name_or_path model --data_root clips"
    )
    assert column(out, "step") == [1, 2]


def test_the_readmes_recipe_trains_with_its_loss(flags, train, tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    monkeypatch.setattr("sys.argv", ["mine.py", *flags(tmp_path / "mine", "--rank 4")])
    monkeypatch.setattr("trainer.run_script", lambda main: main())
    exec(code, {})
    # Huber's loss is half the squared error, and less than that for errors over 1.
    assert 0.3 < column(tmp_path / "mine", "loss")[0] / column(train(), "loss")[0] < 0.5


def test_the_commands_for_the_smoke_runs_folder(train, model, clips, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model(), "runs/smoke/model"), shutil.copytree(clips, "runs/smoke/clips")
    train("--max_train_steps 1", out="runs/smoke/out")
    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("data", "training", "exports", "hacking"))
    assert len(follow(pages.replace("python mine.py", "python train_cogvideox_lora.py"), model)) == 14
    assert all(scan_video(tmp_path / f"runs/{name}.mp4").times for name in ("lora", "merged", "grid"))
    assert len((tmp_path / "runs/scores.csv").read_text().splitlines()) == 1 + 2 * 5
    assert len([*tmp_path.glob("runs/watched/samples/*"), *tmp_path.glob("runs/look/samples/*")]) == 5


def test_each_change_of_mind_in_the_guide(train, data, tmp_path):
    write(data / "a.mp4", shot(0, 1.2, (32, 48)))
    usual, out = f"--data_root {data} --id_token zxq --resume_from_checkpoint latest", tmp_path / "out"
    train(usual, out=out)
    write(data / "b.mp4", shot(1, 1.2, (32, 48)))
    assert column(train(f"{usual} --max_train_steps 3", out=out), "step") == [1, 2, 3]
    second = train(f"{usual} --id_token other --init_lora {out}")
    assert read_metadata(second / "pytorch_lora_weights.safetensors")["trigger"] == "other"
    afresh = re.search(r"To start again . Add `(.*?)`", (ROOT / "docs/first-lora.md").read_text())[1]
    assert column(train(f"{usual} {afresh}", out=out), "step") == [1, 2]
    assert list(out.glob("replaced-*/checkpoint-3"))
