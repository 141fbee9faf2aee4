import os
import tempfile

if not os.environ.get("COGTUNE_TEST_GPU"):  # bit-identical results are promised on the CPU
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
# Runs note their folders there.
os.environ["HF_ASSETS_CACHE"] = os.path.join(tempfile.gettempdir(), "cogtune-test-assets")
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"

import gc
import itertools
import shlex
from functools import cache
from unittest import mock

import pytest
import torch
import worker

import train_cogvideox_lora
import train_full_fsdp
from tools import tiny
from trainer.console import say_once, warn_once
from trainer.model import loading
from trainer.run.dataset import examine_data
from trainer.run.feed import encode_once
from trainer.run.findings import accept_data
from trainer.settings.read import read_settings


@pytest.fixture(scope="session")
def model_with_text(tmp_path_factory):
    def make(kind, length):
        return tiny.make_tiny_model(tmp_path_factory.mktemp("model"), kind, transformer={"max_text_seq_length": length})

    return cache(make)


@pytest.fixture(scope="module")
def model(model_with_text, request):
    """The folder of a tiny model of a kind.

    The published 226 text tokens are nine tenths of a tiny step, so a file that needs them sets TEXT_LENGTH.
    """
    return lambda kind="5b": model_with_text(kind, getattr(request.module, "TEXT_LENGTH", 34))


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    return tiny.make_clips(tmp_path_factory.mktemp("clips"), count=5)


@pytest.fixture(scope="module")
def flags(model, clips, shared_cache):
    """A command line for a small run. Later flags win."""

    def make(out, more="", kind="5b"):
        text = f"--pretrained_model_name_or_path {model(kind)} --data_root {clips} --latent_cache_dir {shared_cache}"
        text += f" --output_dir {out} --max_num_frames 9 --height 32 --width 48 --fps 8"
        words = shlex.split(f"{text} --max_train_steps 2 --learning_rate 1e-3 {more}")
        starts = [i for i, word in enumerate(words) if word.startswith("--")]
        last = {words[start]: words[start:end] for start, end in zip(starts, [*starts[1:], None])}
        return [word for flag in last.values() for word in flag]

    return make


@pytest.fixture
def train(flags, tmp_path):
    """Run a training script in this process, and return its output folder."""
    numbers = itertools.count()

    def run(more="", kind="5b", out=None, fsdp=False):
        out = out or tmp_path / f"out{next(numbers)}"
        if fsdp:
            train_full_fsdp.main(flags(out, more, kind))
        else:
            train_cogvideox_lora.main(flags(out, f"--rank 4 {more}", kind))
        return out

    return run


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def examined(flags, data, tmp_path):
    def examine(more="", extras=None, encode=False):
        args, base = read_settings(flags(tmp_path / "out", f"--data_root {data} --id_token zxq {more}"), sharded=False)
        extras = extras(args) if callable(extras) else extras
        footage = accept_data(args, examine_data(args, base, extras), extras or {})
        return encode_once(args, base, footage, torch.device("cpu"), extras) if encode else footage.train

    return examine


@pytest.fixture
def no_weights(monkeypatch):
    """Fail if any model's weights are loaded."""
    import diffusers
    import transformers

    def fail(cls, *args, **kwargs):
        pytest.fail(f"{cls.__name__} was loaded")

    for cls in (diffusers.ModelMixin, transformers.PreTrainedModel):
        monkeypatch.setattr(cls, "from_pretrained", classmethod(fail))
    monkeypatch.setattr("trainer.model.loading.mapped_weights", lambda *args: pytest.fail(f"{args} was loaded"))


@pytest.fixture
def short_evals():
    """As in a launch's ranks."""
    with worker.short_evals():
        yield


@pytest.fixture
def eager():
    """torchao's optimizers would compile for a minute."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(autouse=True)
def quick_collections():
    """A run collects garbage several times, and would walk all that the libraries have imported each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    torch.manual_seed(0)
    say_once.cache_clear()
    warn_once.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def one_empty_vae():
    """Every start builds the VAE without weights, only to check its files. That takes a tenth of a tiny run."""
    real, made = loading.empty_vae, {}

    def empty_vae(base):
        if base.weightless:  # which is then given dummy weights
            return real(base)
        if repr(base.vae) not in made:
            made[repr(base.vae)] = real(base)
        return made[repr(base.vae)]

    with mock.patch.object(loading, "empty_vae", empty_vae):
        yield
