"""A script's own dataset of latents, against the same clips from files."""

import os
import random
import re
import signal
import sqlite3
import sys
import threading
import time
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import Latents, column, identical, weights

import train_cogvideox_lora
from recipes import distill, latents
from train_cogvideox_lora import make_model, step_loss
from trainer import Script, UserError, paired_mask
from trainer.data.rows import probe_rows
from trainer.files.checkpoints import RunRecord
from trainer.run.record import _is_another_project


@pytest.fixture
def on_rows(flags, tmp_path):
    """Train on a dataset, or on the clips if there is none. Returns the folder, and the batches that the loss got."""

    def run(rows, more="", kind="5b", out="out", **functions):
        def loss(setup, model, batch):
            seen.append(batch)
            return step_loss(setup, model, batch)

        seen, words = [], flags(tmp_path / out, f"--rank 4 {more}", kind)
        if rows is not None:
            del words[words.index("--data_root") : words.index("--data_root") + 2]
        functions = {"make_model": make_model, "step_loss": loss} | functions
        train_cogvideox_lora.main(words, Script(**functions, dataset=None if rows is None else lambda args: rows))
        return tmp_path / out, seen

    return run


@pytest.mark.parametrize("kind", ["5b", "1.5-5B-I2V"])
def test_rows_of_the_clips_latents_train_as_the_clips_do(kind, on_rows):
    more = "--max_train_steps 5 --noised_image_dropout 0 --frame_schedule 2:0.4"
    expected, from_clips = on_rows(None, more, kind, "clips")
    rows = []
    for batch in sorted(from_clips, key=lambda batch: batch.samples[0].clip):
        text = {"text": batch.text[0]} if len(rows) % 2 else {"caption": batch.samples[0].caption}
        image = {} if batch.image is None else {"image": batch.image[0]}
        rows.append({"latents": batch.latents[0].numpy(), "weight": torch.tensor([len(rows)])} | text | image)
    out, seen = on_rows(rows, more, kind)
    assert identical(weights(out), weights(expected))
    assert [batch.extras["weight"].item() for batch in seen] == [int(b.samples[0].clip[-5]) for b in from_clips]


def test_of_many_rows_only_those_that_are_drawn_are_read_and_a_resume_is_exact(on_rows):
    more = "--max_train_steps 4 --train_batch_size 2 --caption_dropout_p 0.3 --eval_share 0.00002"
    rows = Latents(100_000)
    straight, seen = on_rows(rows, more, out="straight")
    drawn = {int(sample.clip.split()[1]) for batch in seen for sample in batch.samples}
    probed = {2**power for power in range(17)} | {*range(64), *range(100_000 - 64, 100_000)}
    assert set(rows.asked) == drawn | probed and len(drawn) == 8 + 2
    assert all(batch.samples[0].clip in ("row 0", "row 1") for batch in seen if len(batch.samples) == 1)

    tracemalloc.start()
    on_rows(rows, f"{more} --stop_at_step 2")
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most < 200 * len(rows)  # the least object for each row would take more
    resumed, _ = on_rows(rows, f"{more} --resume_from_checkpoint latest")
    assert identical(weights(resumed), weights(straight))


def test_a_script_with_only_prompts_needs_no_clip(on_rows):
    prompts = [{"caption": "a cat"}, {"caption": "zxq a dog"}]
    functions = {name: getattr(distill, name) for name in ("make_model", "step_loss", "add_flags", "clip_extras")}
    out, _ = on_rows(prompts, "--num_inference_steps 1 --regression_weight 0 --validation_prompt a", **functions)
    assert len(column(out, "student_loss")) == 1 and len(list(out.glob("samples/*"))) == 2
    _, seen = on_rows(prompts, "--id_token zxq", out="plain")
    assert sorted(batch.samples[0].caption for batch in seen) == ["zxq a cat", "zxq a dog"]
    assert seen[0].latents.shape == (1, 3, 16, 4, 6) and not seen[0].latents.any()


def test_a_scripts_sampler_gets_a_row_with_the_prompts_text(on_rows):
    def sample(setup, model, batch):
        given.append(batch)
        return batch.noise

    given, rows = [], Latents(3)
    out, (with_prompt, *_) = on_rows([rows[0] | {"text": "a cat"}], "--max_train_steps 1")
    on_rows(rows, f"--sample_only --init_lora {out} --validation_prompt 'a cat'", out="look", sample=sample)
    assert torch.equal(given[0].text, with_prompt.text) and torch.equal(given[0].latents[0], rows[0]["latents"])


@pytest.mark.parametrize(
    "change, named",
    [
        ({"latents": torch.zeros(3, 16, 4, 4)}, "--width"),
        ({"latents": torch.full((3, 16, 4, 6), torch.nan)}, "not finite"),
        ({"latents": torch.zeros(16, 3, 4, 6)}, "frames, channels.*in that order$"),
        ({"latents": np.ones((3, 16, 4, 6), np.uint16)}, "whole numbers"),
        ({"text": torch.ones(34, 32, dtype=torch.int16)}, "whole numbers"),
        ({"text": None, "description": "a cat"}, "--caption_column"),
        ({"text": "a cat", "prompt": "a dog"}, "both fit"),
        ({"latents": None}, "latents"),
        ({"latents": [[1], [1, 2]]}, "latents"),
        ({"text": None}, "caption"),
        ({"text": torch.zeros(7, 32)}, "text"),
        ({"depth": torch.zeros(2)}, "depth"),
    ],
)
def test_checking_names_a_bad_row(change, named, on_rows, no_weights):
    rows = list(Latents(4))
    rows[2] |= change
    with pytest.raises(UserError, match=f"1 row cannot be used:\\s+row 2 .*{named}"):
        on_rows(rows, "--check_data")


def test_a_bad_row_is_named_when_it_is_drawn_and_the_steps_before_it_are_saved(on_rows, tmp_path):
    rows = list(Latents(5))
    order = [int(batch.samples[0].clip[-1]) for batch in on_rows(rows, "--max_train_steps 5", out="good")[1]]
    place = 2 if order[2] else 3  # the first row is read at the start
    rows[order[place]]["latents"][0] = torch.inf
    with pytest.raises(UserError, match=f"row {order[place]} "):
        on_rows(rows, "--max_train_steps 5")
    assert (tmp_path / f"out/checkpoint-{place}").is_dir()


def test_captions_can_be_encoded_beforehand(on_rows, monkeypatch):
    rows = [{"caption": f"caption {number}"} for number in range(3)]
    on_rows(rows, "--cache_only")
    monkeypatch.setattr("trainer.data.encoding.load_text_encoder", None)
    assert len(on_rows(rows, "--max_train_steps 3")[1]) == 3


@pytest.mark.parametrize(
    "rows, more, functions, named",
    [
        (Latents(2), "--random_flip", {}, "--random_flip"),
        (Latents(2), "--id_token zxq", {}, "--id_token"),
        (Latents(2), "", {"clip_extras": lambda args: {"edges": paired_mask("edges")}}, "edges"),
        ([], "", {}, "at least one row"),
        ({"latents": [0]}, "", {}, "sequence of dicts"),
    ],
)
def test_refusals(rows, more, functions, named, on_rows, no_weights):
    with pytest.raises(UserError, match=named):
        on_rows(rows, more, **functions)


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist([{name: value.tolist() for name, value in row.items()} for row in rows])
    if path.suffix == ".parquet":
        return pq.write_table(table, path, row_group_size=18)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, 4)


@pytest.mark.parametrize(
    "names",
    [
        "data/train-{}.parquet data/test-0.parquet",
        "train/data-{}.arrow test/data-0.arrow",
        "training-{}.parquet testing.parquet",
    ],
)
def test_the_recipe_reads_the_training_split(names, on_rows, flags, tmp_path):
    rows, (training, test) = list(Latents(23)), names.split()
    for name, part in ((training.format(0), rows[:20]), (training.format(1), rows[20:]), (test, rows[:1])):
        write_rows(tmp_path / "set" / name, part)
    words = flags(tmp_path / "recipe", f"--rank 4 --dataset_name {tmp_path}/set --cache_dir {tmp_path}/hub")
    table = latents.dataset(train_cogvideox_lora.trainer.parse_flags(words, sharded=False))
    assert len(table) == 23
    assert all(np.array_equal(table[i][name], rows[i][name]) for i in range(23) for name in rows[i])
    latents.main(words)
    assert identical(weights(tmp_path / "recipe"), weights(on_rows(rows)[0]))


def test_the_recipe_names_a_damaged_file_and_its_missing_package(flags, tmp_path, monkeypatch):
    (tmp_path / "a.parquet").write_text("cut off")
    words = flags(tmp_path / "out", f"--dataset_name {tmp_path}/a.parquet --cache_dir {tmp_path}/hub")
    with pytest.raises(UserError, match=re.escape("a.parquet is not a whole")):
        latents.main(words)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="pip install datasets"):
        latents.main(words)


def test_the_recipe_leaves_out_the_shards_of_an_earlier_save(flags, tmp_path):
    import datasets

    rows = [{name: value.tolist() for name, value in row.items()} for row in Latents(4)]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "set", num_shards=2)
    datasets.Dataset.from_list(rows[3:]).save_to_disk(tmp_path / "set")
    args = train_cogvideox_lora.trainer.parse_flags(["--dataset_name", tmp_path / "set"], sharded=False)
    assert [row["latents"].tolist() for row in latents.dataset(args)] == [rows[3]["latents"]]


def test_rows_find_their_captions_split_and_trigger_word_as_clips_do(on_rows):
    rows = [
        {"prompt": "a  cat\n", "split": "train"},
        {"Caption": "zxq, a dog", "split": "train"},
        {"text": "zxqs", "split": None},
        {"text": "unseen", "split": "Validation"},
    ]
    _, seen = on_rows(rows, "--id_token zxq --max_train_steps 6")
    assert {batch.samples[0].caption for batch in seen} == {"zxq a cat", "zxq, a dog", "zxq zxqs"}


def test_one_thread_makes_and_reads_the_dataset(flags, tmp_path):
    class InDatabase(Latents):
        def __init__(self, args):
            super().__init__(6)
            self.connection = sqlite3.connect(":memory:")  # which raises in any other thread

        def __getitem__(self, number):
            return super().__getitem__(self.connection.execute("select ?", (number,)).fetchone()[0])

    words = flags(tmp_path / "out", "--rank 4 --eval_steps 1 --eval_share 0.2")
    train_cogvideox_lora.main(words, Script(make_model, step_loss, dataset=InDatabase))
    assert len(column(tmp_path / "out", "eval_loss")) == 2


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, lambda: 0 * torch.rand(()), np.random.default_rng(0).random]
)
def test_a_read_that_draws_random_numbers_is_refused_at_the_start(draw, on_rows, no_weights):
    class Windows(Latents):
        def __getitem__(self, number):
            row = super().__getitem__(number)
            return row | {"latents": row["latents"] + draw()} if number else row

    with pytest.raises(UserError, match="draws random numbers"):
        on_rows(Windows(3))


@pytest.mark.parametrize("more", ["", "--eval_steps 1"])
def test_a_signal_ends_a_run_whose_read_has_stalled(more, on_rows, tmp_path, monkeypatch):
    class Stalling(Latents):
        def __getitem__(self, number):
            if has_stepped.is_set():
                os.kill(os.getpid(), signal.SIGTERM)
                is_over.wait(60)
            return super().__getitem__(number)

    def loss(setup, model, batch):
        if batch.step == 1:
            has_stepped.set()
            time.sleep(0.2)
        return step_loss(setup, model, batch)

    has_stepped, is_over = threading.Event(), threading.Event()
    monkeypatch.setattr("trainer.signals._PATIENCE_SECONDS", 0.05)
    started = time.monotonic()
    out, _ = on_rows(Stalling(3), f"--max_train_steps 9 {more}", step_loss=loss)
    is_over.set()
    assert time.monotonic() < started + 50
    assert [path.name for path in out.glob("checkpoint-*")] == [f"checkpoint-{len(column(out, 'loss'))}"]


def test_other_rows_do_not_continue_a_run_and_more_rows_do(on_rows):
    rows, more = list(Latents(8)), "--resume_from_checkpoint latest --max_train_steps"
    out, _ = on_rows(rows[:3], f"{more} 1")
    with pytest.raises(UserError, match="other data"):
        on_rows(rows[5:], f"{more} 2")
    on_rows(rows, f"{more} 2")
    assert column(out, "step") == [1, 2]


@pytest.mark.parametrize("count", [3, 100, 128, 150, 5000])
def test_edited_rows_are_the_same_project_and_other_rows_are_not(count):
    def record(values, caption="a"):
        rows = [{"latents": np.full(4, value), "caption": f"{caption} {value}"} for value in values]
        return RunRecord("", {}, {}, {}, "", data_files=probe_rows(rows.__getitem__, range(len(rows))))

    values = list(range(count))
    new = list(range(count, 2 * count + 1000))
    without_one = [0, *values[2:]]
    edits = [
        record(without_one),
        record(values, caption="b"),
        record(new[:1] + values),
        record(new[:10] + without_one + new[10:20]),
        record(new + without_one),
        record(without_one + new),
        record(values[::-1]),
    ]
    saved = record(values)
    assert not any(_is_another_project(saved, edited) for edited in edits)
    assert all(_is_another_project(saved, record(other)) for other in (new[:3], new[:count], new))
