"""The trigger word and the base belong to the weights, and a message's advice works when it is followed."""

import re
import shutil

import pytest
from helpers import column
from reels import shot, write

import export
import prepare
import sample
from recipes import preserve
from trainer.errors import UserError
from trainer.model.exports import export_header

TEXT_LENGTH = 32
RESUME = "--resume_from_checkpoint latest --max_train_steps 3"


@pytest.mark.parametrize("change", ["--id_token b", "", "--id_token a --image_latent_scale 2"])
def test_a_resume_cannot_change_what_the_header_says_of_all_steps(change, train):
    out = train("--id_token a", "5b-I2V")
    with pytest.raises(UserError, match=r"cannot be resumed[^$]*--i\w+: .*was"):
        train(f"{change} {RESUME}", "5b-I2V", out)


def test_init_lora_passes_on_the_trigger_word_and_the_image_scale(train):
    first = train("--id_token zxq --image_latent_scale 2", "5b-I2V")
    second = train(f"--init_lora {first}", "5b-I2V")
    shutil.rmtree(first)
    train(f"--init_lora {first} {RESUME}", "5b-I2V", second)
    assert [export_header(second)[name] for name in ("trigger", "image_latent_scale", "step")] == ["zxq", "2.0", "3"]
    assert "trigger" not in export_header(train(f"--init_lora {second} --id_token ''", "5b-I2V"))


@pytest.mark.parametrize(
    "change",
    ["--rank 8", "--rank 2", "--target_modules to_q", "--id_token b", "--lora_alpha 1", "--train_batch_size 2"],
)
def test_the_advice_for_a_refused_resume_works(change, train):
    out = train()
    with pytest.raises(UserError, match="another --output_dir") as refusal:
        train(f"{change} {RESUME}", out=out)
    advice = "".join(re.findall(r"--init_lora [^\s,]+", str(refusal.value)))
    assert bool(advice) == (not change.startswith(("--rank", "--target")))
    assert column(train(f"{change} {advice}"), "step") == [1, 2]


def test_the_advice_for_a_resume_without_the_trigger_word_drops_it(train):
    out = train("--id_token a")
    with pytest.raises(UserError) as refusal:
        train(RESUME, out=out)
    assert "trigger" not in export_header(train(re.search("With (.*), it starts", str(refusal.value))[1]))


def test_a_resume_shows_new_warnings_and_new_footage_is_sent_to_prepare(train, data, capsys):
    write(data / "a.mp4", shot(0, 1.2, (32, 48)))
    prepare.main(["--data_root", data, "--caption_model", "none"])
    out = train(f"--data_root {data} --id_token z")
    assert "have no caption" in capsys.readouterr().err
    write(data / "b.mp4", shot(1, 1.2, (32, 48)))
    train(f"--data_root {data} --id_token z {RESUME}", out=out)
    (warning,) = re.findall("warning: .*", capsys.readouterr().err)
    assert re.search("b.mp4.*prepare.py", warning)


@pytest.mark.parametrize(
    "files, place",
    [
        ({"metadata.csv": "file_name,text\na.mp4,\nb.mp4,b\n"}, "line 2 of the caption column of metadata.csv"),
        ({"videos.txt": "a.mp4\nb.mp4", "prompts.txt": "\nb"}, "line 1 of the prompts beside videos.txt"),
        ({"b.txt": "b"}, "a .txt beside it"),
    ],
)
def test_a_missing_caption_is_asked_for_where_it_would_be_read(files, place, train, data):
    for seed, name in enumerate("ab"):
        write(data / f"{name}.mp4", shot(seed, 1.2, (32, 48)))
    for name, text in files.items():
        (data / name).write_text(text)
    with pytest.raises(UserError, match=place):
        train(f"--data_root {data}")


def test_a_folder_remembers_the_model_that_it_was_prepared_for(model, data, capsys):
    write(data / "a.mp4", shot(0, 3, (32, 48)))
    flags, commands = ["--data_root", data, "--caption_model", "none"], []
    for more in (["--pretrained_model_name_or_path", model("5b-I2V")], []):
        prepare.main([*flags, *more])
        commands.append(capsys.readouterr().out.splitlines()[-1])
    assert commands[0] == commands[1]


@pytest.mark.parametrize("form", ["export", "combined", "file", "recipe", "named ema", "relative", "whole"])
def test_weights_name_their_base_wherever_they_are(form, train, flags, model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(model().parent)
    out, source = tmp_path / ("ema" if form == "named ema" else "run"), tmp_path / "exported"
    if form == "recipe":
        preserve.main(flags(out, "--rank 4 --id_token z"))
    else:
        train(f"--pretrained_model_name_or_path {model().name}", out=out, fsdp=form == "whole")
    monkeypatch.chdir(tmp_path)
    if form in ("export", "whole"):
        export.main(["--checkpoint", out / "checkpoint-2", "--output_dir", source])
    elif form == "combined":
        export.main(["--lora", out, out, "--output_dir", source])
    elif form == "file":
        source = shutil.copy(out / "pytorch_lora_weights.safetensors", tmp_path / "mine.safetensors")
    else:
        source = out
        shutil.rmtree(out / "checkpoint-2")
    sample.main(["--transformer" if form == "whole" else "--lora", source, "--prompt", "z", "--num_inference_steps", 1])
    assert f"{model()}, as in {source}" in capsys.readouterr().out
