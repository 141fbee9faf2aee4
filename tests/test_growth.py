"""Work that must not grow faster than the job. It is counted here, and tools/measure/growth.py times it."""

import random

import numpy as np
import pytest
import torch

from common import samplers
from common.samplers import keyed_generator
from trainer.data import frames, shots
from trainer.data.bars import Edges
from trainer.data.watching import Seen
from trainer.errors import UserError
from trainer.files import metrics
from trainer.model.cogvideox import Shape


def test_a_second_log_in_a_step_writes_only_the_last_rows(tmp_path, monkeypatch):
    file, rng = metrics.MetricsFile(tmp_path / "metrics.csv", ["step", "loss", "x"]), random.Random(0)
    file.add(0, {"loss": 1.0})
    monkeypatch.setattr(file, "write", None)
    expected = {0: {"step": "0", "loss": "1.0", "x": ""}}
    for step in range(2, 100, 2):
        for logged, name in ((step, "loss"), (max(0, step - rng.randrange(5)), "x")):
            value = round(rng.random(), rng.randrange(9))
            file.add(logged, {name: value})
            expected.setdefault(logged, {"step": str(logged), "loss": "", "x": ""})[name] = str(value)
    assert metrics.read_metrics(file.path) == [expected[step] for step in sorted(expected)]


def test_the_order_of_clips_is_the_released_one():
    shapes = [Shape(count, 16, 16) for count in random.Random(0).choices([1, 9, 17], k=20)]
    generator, members = keyed_generator(7, "order", 0), {}
    for index in torch.randperm(20, generator=generator).tolist():
        members.setdefault(shapes[index], []).append(index)
    batches = [[index] for own in members.values() for index in own]
    expected = [batches[index] for index in torch.randperm(len(batches), generator=generator).tolist()]
    assert [frames.clips_at(frames.bucket_numbers(shapes), 1, 7, step) for step in range(len(batches))] == expected


def test_an_epoch_is_shuffled_once_and_its_length_has_a_limit(train, data, monkeypatch):
    keys, real = [], samplers.keyed_generator
    monkeypatch.setattr(samplers, "keyed_generator", lambda *key: keys.append(key) or real(*key))
    train("--repeats *=9999 --max_train_steps 3")
    assert sum("order" in key for key in keys) == 1
    (data / "metadata.csv").write_text("file_name,text,repeats\n" + "a.mp4,a,9999\n" * 2000)
    with pytest.raises(UserError, match="19,998,000 samples, and the limit is 5,000,000"):
        train(f"--data_root {data}")


def test_the_bars_of_one_long_take_cost_no_more_than_its_length(monkeypatch):
    examined, real = [], shots.shot_bars
    monkeypatch.setattr(shots, "shot_bars", lambda edges, *usual: examined.append(len(edges)) or real(edges, *usual))
    looks, pictures = range(600), np.random.default_rng(0).integers(100, 110, (600, 432), np.uint8)
    seen = Seen(
        (180, 320), [look / 10 for look in looks], list(looks), bytearray(pictures), [False] * 600, [True] * 600
    )
    seen.edges = {look: Edges((20, 20, 0, 0), (True,) * 4, seen.size) for look in looks[::10]}
    assert [stretch.crop for stretch in shots.find_stretches(seen, 6)] == ["320:140:0:20"] * 10
    assert sum(examined) <= 2 * len(seen.edges)
