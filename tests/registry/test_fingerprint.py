"""The identity of weights, and adapters that know their base's."""

import os
import shutil
import stat

import pytest
from safetensors.numpy import load_file, save_file

from batching.checkpoint.safetensors.source import files_stamp
from batching.checkpoint.source import open_source
from batching.errors import ModelError
from batching.registry.adapters import BASE_RECORD, record_base
from batching.registry.fingerprint import fingerprint
from tests.support.files import MODELS, TINY, variant
from tests.support.gguf import FIXTURES, RECITER
from tests.support.registry import negate, overwrite_in_place, small_adapter, trained_adapter
from tests.support.server import serve


def test_stored_fingerprints_stay_true():
    assert fingerprint(TINY) == "ea790759f47e1a97250f649d3099eb9745b1b710c18d3a455a4280c6dab8caff"
    assert fingerprint(RECITER) == "72e69c9e090a73f0a212839b0820feac3d23caa5b4e073e8533d2896f5cb3702"


def test_dates_places_shards_and_small_files_do_not_count(tmp_path):
    folder = variant(tmp_path / "m", generation_config={"top_k": 1}, tokenizer_config={"chat_template": "x"})
    tensors = list(load_file(folder / "model.safetensors").items())
    (folder / "model.safetensors").unlink()
    for part in range(2):
        save_file(dict(tensors[part::2]), folder / f"model-0000{part + 1}-of-00002.safetensors", {"by": "another"})
    assert fingerprint(folder) == fingerprint(TINY)
    assert fingerprint(shutil.copy(RECITER, tmp_path / "other.gguf")) == fingerprint(RECITER)


def test_every_tensor_counts(tmp_path):
    path, seen = variant(tmp_path / "m") / "model.safetensors", {fingerprint(TINY)}
    for name in load_file(path):
        overwrite_in_place(path, negate(name))
        seen.add(fingerprint(path.parent))
    assert len(seen) == 1 + len(load_file(path))


def test_any_part_names_a_split_gguf_and_the_last_counts_too(tmp_path):
    parts = [shutil.copy(part, tmp_path / part.name) for part in sorted(FIXTURES.glob("qwen3-*.gguf"))]
    before = fingerprint(FIXTURES / parts[0].name)
    assert list(map(fingerprint, parts)) == [before] * 3
    stored = next(each for each in open_source(parts[0]).tensors.values() if each.path == parts[-1])

    def edit(contents):
        contents[stored.offset] ^= 1

    overwrite_in_place(parts[-1], edit)
    assert fingerprint(parts[0]) != before


@pytest.mark.parametrize("kept_bytes", [0, 20, -9])
def test_a_file_that_is_cut_short_is_named(kept_bytes, tmp_path):
    path = variant(tmp_path / "m") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(ModelError, match=r"model.safetensors is .*incomplete"):
        fingerprint(path.parent)


def test_changes_to_a_stamp_do_not_cancel(tmp_path):
    paths = [tmp_path / "a", tmp_path / "b"]
    stamps = set()
    for dates in [(1, 2), (2, 1)]:
        for path, date in zip(paths, dates, strict=True):
            path.touch()
            os.utime(path, (date, date))
        stamps |= {files_stamp(paths), files_stamp([*paths, tmp_path / "missing"])}
    assert len(stamps) == 4


def test_a_trained_adapter_refuses_other_weights_until_it_is_moved(create, tmp_path):
    def ask(name):
        return server.post("completions", model=name, prompt="a", max_tokens=1)

    base, adapter = variant(tmp_path / "base"), trained_adapter(tmp_path, "")
    record_base(adapter, fingerprint(base))
    assert stat.S_IMODE((adapter / BASE_RECORD).stat().st_mode) == 0o600
    create("base", "--model-dir", base)
    create("tuned", "--parent", "base", "--lora", adapter)
    create("downloaded", "--parent", "base", "--lora", small_adapter(tmp_path / "downloaded"))
    with serve(registry=create.registry) as server:
        (base / "model.safetensors").touch()
        assert ask("tuned").is_success
        overwrite_in_place(base / "model.safetensors", negate("model.layers.1.mlp.up_proj.weight"))
        refusal = ask("tuned")
        assert refusal.status_code == 400 and "POST /v1/fine_tuning/jobs/ftjob-1/rebase" in refusal.text
        assert ask("downloaded").is_success
        record_base(adapter, fingerprint(base))
        assert ask("tuned").is_success

        create("awq", "--model-dir", MODELS / "tiny-awq")
        with pytest.raises(SystemExit, match=r"other weights.*--rebase"):
            create("small", "--parent", "awq", "--lora", adapter)
        create("small", "--parent", "awq", "--lora", adapter, "--rebase")
        create("--update", "small", "--top-k", 2)
        assert ask("small").is_success and ask("tuned").is_success
        create("--update", "awq", "--model-dir", MODELS / "tiny-gptq")
        assert ask("small").status_code == 400
