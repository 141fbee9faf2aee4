"""The weights' digests: the same as ever, made beside other work, and never waited for in silence."""

import hashlib
import json
import threading
from concurrent.futures import CancelledError

import pytest

from trainer.data import hashing
from trainer.data.cache import file_digest
from trainer.run import start


def plain_digest(*contents):
    digests = [hashlib.sha256(content).hexdigest() for content in contents]
    return hashlib.sha256(json.dumps([digests]).encode()).hexdigest()[:40]


@pytest.fixture
def gate(monkeypatch):
    """Holds every thread back from its file, until it is set."""
    gate, real = threading.Event(), hashing.remember
    monkeypatch.setattr(hashing, "remember", lambda *args: gate.wait(60) and real(*args))
    yield gate
    gate.set()


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "weights").write_bytes(b"0123456789")
    return tmp_path / "weights"


def test_the_digest_is_of_each_files_sha256_and_is_remembered(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_CHUNK_BYTES", 3)
    (tmp_path / "empty").touch()
    assert hashing.files_digest(tmp_path, [weights, tmp_path / "empty"]) == plain_digest(b"0123456789", b"")
    monkeypatch.setattr(hashlib, "file_digest", None)
    assert file_digest(tmp_path, weights) == hashlib.sha256(b"0123456789").hexdigest()


def test_a_file_that_changes_after_it_was_hashed_ahead_is_hashed_again(weights, tmp_path):
    with hashing.hashing_threads():
        hashing.hash_ahead(tmp_path, [weights])[0].result()
        weights.write_bytes(b"other")
        assert hashing.files_digest(tmp_path, [weights]) == plain_digest(b"other")


def test_a_wait_has_a_bar(weights, gate, tmp_path, monkeypatch, capsys):
    def opening_the_gate(*args, **options):
        gate.set()
        return real(*args, **options)

    real = hashing.progress
    monkeypatch.setattr(hashing, "progress", opening_the_gate)
    monkeypatch.setattr(hashing, "_SILENT_SECONDS", 0)
    assert hashing.files_digest(tmp_path, [weights]) == plain_digest(b"0123456789")
    assert "hashing the weights, once: 100%" in capsys.readouterr().err


def test_an_error_ends_the_hashing_and_leaves_no_digest(weights, tmp_path, monkeypatch):
    def after_the_block(state, *args):
        state.is_over.wait(60)
        return real(state, *args)

    real = hashing._digest
    monkeypatch.setattr(hashing, "_digest", after_the_block)
    with pytest.raises(KeyboardInterrupt), hashing.hashing_threads():
        (digest,) = hashing.hash_ahead(tmp_path / "cache", [weights])
        raise KeyboardInterrupt
    with pytest.raises(CancelledError):
        digest.result()
    assert not (tmp_path / "cache").exists()


def test_a_new_run_hashes_each_file_once_and_encodes_before_it_needs_the_transformers(train, model, monkeypatch):
    hashed, is_encoded = [], threading.Event()
    real_digest, real_encode = hashing._digest, start.encode_once

    def digest(state, cache, path):
        hashed.append(path)
        assert path.parent.name != "transformer" or is_encoded.wait(60)
        return real_digest(state, cache, path)

    def encode(*args):
        feed = real_encode(*args)
        is_encoded.set()
        return feed

    monkeypatch.setattr(hashing, "_digest", digest)
    monkeypatch.setattr(start, "encode_once", encode)
    record = (train() / "checkpoint-2/checkpoint.json").read_text()
    assert len(hashed) == len(set(hashed)) and set(model().rglob("*.safetensors")) <= set(hashed)
    (transformer,) = model().glob("transformer/*.safetensors")
    assert f"CogVideoX-5b {plain_digest(transformer.read_bytes())[:12]}" in record
