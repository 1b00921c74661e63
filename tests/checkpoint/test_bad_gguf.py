"""GGUF files that are damaged, absurd or no language model, each of which gets a clear refusal."""

import copy
import itertools
import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import save_random
from support.gguf_files import converted
from support.running import error_message

import unembed
from unembed import CheckpointError
from unembed.checkpoint.gguf import header
from unembed.checkpoint.locate import locate
from unembed.checkpoint.tensors import stored_tensors
from unembed.model.load import load_decoder

FUZZED_FAMILIES = ("llama", "gpt2", "granitemoehybrid", "gemma4_text", "lfm3", "qwen3_5_moe_text")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {family: converted(save_random(tmp_path_factory.mktemp(family), family)) for family in FUZZED_FAMILIES}


@pytest.fixture
def contents(originals):
    return copy.deepcopy(originals["llama"])


@pytest.fixture
def path(contents, tmp_path):
    return contents.write(tmp_path / "model.gguf")


@pytest.fixture(scope="module")
def new_path(tmp_path_factory):
    """Return a function that deletes the last path that it gave, and gives another."""
    folder, numbers = tmp_path_factory.mktemp("fuzz"), itertools.count()

    def make():
        for old in folder.iterdir():
            old.unlink()
        return folder / f"{next(numbers)}.gguf"

    return make


def list_tensors(path):
    checkpoint = locate(path)
    return checkpoint.spec, stored_tensors(checkpoint.spec, checkpoint.weights, checkpoint.changes)


def read_whole(path):
    load_decoder(*list_tensors(path), lambda source, _: source.read())


def overwrite(path, after, skip, data):
    """Put `data` in a file, `skip` bytes after the first occurrence of `after`."""
    old = path.read_bytes()
    start = old.index(after) + len(after) + skip
    path.write_bytes(old[:start] + data + old[start + len(data) :])


def test_the_header_is_what_the_gguf_package_reads(contents, tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "a.gguf", "llama")
    writer.add_custom_alignment(128)
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = {"STRING": "naïve 猫", "BOOL": True}.get(kind.name, -7 if kind.name.startswith(("I", "F")) else 200)
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    for name, values in contents.tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    expected, found = gguf.GGUFReader(path), header.read_header(path)
    metadata = {key: list(x) if isinstance(x, header.StringArray) else x for key, x in found.metadata.items()}
    assert metadata == {key: x.contents() for key, x in expected.fields.items() if not key.startswith("GGUF.")}
    records = [(x.name, path, x.data.shape, x.tensor_type, x.data_offset) for x in expected.tensors]
    assert list(found.tensors.values()) == records


def test_a_file_cut_anywhere_is_refused(path, new_path):
    data = path.read_bytes()
    last = max(record.offset for record in header.read_header(path).tensors.values())
    for length in [*range(4, 120), *range(120, 12_000, 211), len(data) // 2, last, last + 1, len(data) - 33]:
        (cut := new_path()).write_bytes(data[:length])
        with pytest.raises(CheckpointError, match="truncated or damaged"):
            list_tensors(cut)


ABSURD = struct.pack("<Q", 1 << 62)
DAMAGE = {
    "tensor-count": (b"GGUF", 4, ABSURD, "claims 4,611,686,018,427,387,904 tensors"),
    "key-count": (b"GGUF", 12, ABSURD, "claims .* metadata keys"),
    "key-length": (b"GGUF", 20, ABSURD, "runs past the end"),
    "version": (b"GGUF", 0, b"\1", "version 1 GGUF"),
    "big-endian": (b"GGUF", 0, b"\0\0\0\3", "big-endian"),
    "value-type": (b"llama.block_count", 0, b"\77", "unknown type 63"),
    "array-length": (b"tokenizer.ggml.tokens", 8, ABSURD, "claims .* items in an array"),
    "token-length": (b"tokenizer.ggml.tokens", 16, b"\xff" * 8, "runs past the end"),
    "dimensions": (b"token_embd.weight", 0, b"\xff", "claims 255 dimensions"),
    "tensor-size": (b"attn_q.weight", 4, ABSURD, "`blk.0.attn_q.weight` runs past the end"),
    "empty-tensor": (b"attn_q.weight", 4, bytes(8), r"has the shape \(72, 0\)"),
    "unknown-type": (b"attn_q.weight", 20, b"\xc8", "type number 200, which is not implemented"),
    "integer-type": (b"attn_q.weight", 20, b"\x1a", "type I32, which is not implemented"),
    "part-of-a-block": (b"attn_q.weight", 20, b"\x02", "which Q4_0 can't have"),
    "offset": (b"attn_q.weight", 24, ABSURD, "tensors run past the end"),
    "overlap": (b"attn_q.weight", 24, bytes(8), "`token_embd.weight` overlaps `blk.0.attn_q.weight`"),
    "name-length": (b"token_embd.weight", -24, b"\1", "claims 273 bytes in a tensor's name"),
    "same-name": (b"blk.0.attn_k.weight", -8, b"q", "of the same name"),
    "magic": (b"", 0, b"<htm", "not a GGUF file"),
    "lfs-pointer": (b"", 0, b"version https://git-lfs.github.com", "Git LFS pointer"),
}


@pytest.mark.parametrize(("after", "skip", "data", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_header_is_refused(path, after, skip, data, message):
    overwrite(path, after, skip, data)
    with pytest.raises(CheckpointError, match=message):
        list_tensors(path)


def test_a_header_over_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(header, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(CheckpointError, match="header is over the limit"):
        locate(path)


CHANGES = {
    "architecture": (lambda x: setattr(x, "architecture", "mamba"), "architecture 'mamba'.* are llama, "),
    "old-projector": (lambda x: setattr(x, "architecture", "clip"), "is a projector"),
    "projector": (lambda x: x.metadata.update({"general.type": "mmproj"}), "is a projector"),
    "adapter": (lambda x: x.metadata.update({"general.type": "adapter"}), "is an adapter"),
    "vocabulary": (lambda x: x.tensors.clear(), "no weights"),
    "embedding-model": (lambda x: x.settings.update(pooling_type=3), "embedding or reranking model"),
    "rotated": (lambda x: x.metadata.update({"prism.hadamard.version": 1}), "Hadamard"),
    "lone-part": (lambda x: x.metadata.update({"split.no": 0, "split.count": 3}), "split GGUF file"),
    "alignment": (lambda x: x.metadata.update({"general.alignment": 0}), "power of two"),
    "block-count": (lambda x: x.settings.update(block_count=1 << 30), "`block_count` is 1073741824; it must"),
    "no-width": (lambda x: x.settings.pop("embedding_length"), "`embedding_length` is missing"),
    "other-width": (lambda x: x.settings.update(embedding_length=1 << 20), "`token_embd.weight` has shape"),
    "more-blocks": (lambda x: x.settings.update(block_count=3), "no tensor `blk.2.ffn_down.weight`"),
    "fewer-blocks": (lambda x: x.settings.update(block_count=1), "hold `blk.1.*no use for"),
    "scale-tensor": (lambda x: x.tensors.update({"blk.0.attn_q.scale": np.ones(1)}), "`blk.0.attn_q.scale`.* no use"),
    "rope-factors": (lambda x: x.tensors.update({"rope_freqs.weight": np.zeros(6)}), "6 positive numbers"),
    "nan": (lambda x: x.tensors["blk.1.ffn_up.weight"].fill(np.nan), "`blk.1.ffn_up.weight` holds NaN"),
}


@pytest.mark.parametrize(("change", "message"), CHANGES.values(), ids=CHANGES)
def test_a_file_that_is_no_runnable_model_is_refused(contents, tmp_path, change, message):
    change(contents)
    with pytest.raises(CheckpointError, match=message):
        read_whole(contents.write(tmp_path / "a.gguf"))


def test_mixtral_and_mamba_layers_are_refused(originals, tmp_path):
    mixtral, hybrid = copy.deepcopy(originals["qwen3_5_moe_text"]), copy.deepcopy(originals["granitemoehybrid"])
    mixtral.architecture = "llama"
    del mixtral.settings["rope.dimension_count"]
    with pytest.raises(CheckpointError, match="llama model with experts"):
        locate(mixtral.write(tmp_path / "mixtral.gguf"))
    hybrid.architecture, hybrid.settings["attention.head_count_kv"] = "granitehybrid", [0, 2]
    with pytest.raises(CheckpointError, match="Mamba layers can't be run"):
        locate(hybrid.write(tmp_path / "hybrid.gguf"))


def test_a_file_that_shrinks_while_it_is_read_is_refused(path):
    spec, tensors = list_tensors(path)
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(CheckpointError, match="truncated or damaged"):
        load_decoder(spec, tensors, lambda source, _: source.read())


def test_the_command_line_refuses_a_truncated_download_in_one_line(path):
    unembed.load(path, backend="torch")
    path.write_bytes(path.read_bytes()[:-99])
    assert "truncated or damaged" in error_message("generate", "-m", path, "The cat")


NUMBERS = st.sampled_from([0, 1, 2, 3, 7, 12, 72, 1 << 24, (1 << 31) - 1, -1])
VALUES = NUMBERS | st.floats(width=32) | st.booleans() | st.sampled_from(["yarn", "longrope", "?"])
VALUES |= st.lists(NUMBERS, min_size=1, max_size=5) | st.just(["a"])
SHAPES = st.lists(st.sampled_from([1, 4, 6, 72]), max_size=3)  # An empty shape drops the tensor.
EXAMPLES = [60, pytest.param(5000, marks=pytest.mark.large)]


@pytest.mark.parametrize("examples", EXAMPLES)
def test_random_bytes_in_the_header_raise_nothing_but_a_refusal(contents, new_path, examples):
    contents.metadata = {"tokenizer.ggml.tokens": ["a", "bc"], "tokenizer.ggml.token_type": [1, 1]}
    original = contents.write(path := new_path()).read_bytes()
    end = min(record.offset for record in header.read_header(path).tensors.values())

    @settings(max_examples=examples)
    @given(st.lists(st.tuples(st.integers(0, end), st.binary(min_size=1, max_size=8)), min_size=1, max_size=3))
    def check(changes):
        data = bytearray(original)
        for start, new in changes:
            data[start : start + len(new)] = new
        (path := new_path()).write_bytes(data)
        with suppress(CheckpointError):
            read_whole(path)

    check()


@pytest.mark.parametrize("examples", EXAMPLES)
def test_random_metadata_and_shapes_raise_nothing_but_a_refusal(originals, new_path, examples):
    keys = sorted({key for each in originals.values() for key in each.settings} | {"nextn_predict_layers"})
    keys += [f"rope.scaling.{key}" for key in ("type", "factor", "original_context_length", "finetuned")]

    @settings(max_examples=examples)
    @given(st.sampled_from(FUZZED_FAMILIES), st.dictionaries(st.sampled_from(keys), st.none() | VALUES), st.data())
    def check(family, changes, data):
        contents = copy.copy(originals[family])
        changed = contents.settings | dict(list(changes.items())[:3])
        contents.settings = {key: value for key, value in changed.items() if value is not None}
        if data.draw(st.booleans()):
            name, shape = data.draw(st.sampled_from(list(contents.tensors))), data.draw(SHAPES)
            contents.tensors = {key: x for key, x in (contents.tensors | {name: np.ones(shape)}).items() if x.ndim}
        with suppress(CheckpointError):
            read_whole(contents.write(new_path()))

    check()


ODD_STRINGS = [b"", b"a", b"\0", b"a\0", b"\1" + bytes(7), b"x" * 255, b"x" * 256, b"x" * 257]


@given(st.lists(st.tuples(st.sampled_from(ODD_STRINGS), st.sampled_from([1, 2, 1100, 15000])), max_size=4))
def test_a_long_array_of_strings_is_passed_exactly_whatever_they_hold(tmp_path_factory, runs):
    def packed(text):
        return struct.pack("<Q", len(text)) + text

    items = [text for text, count in runs for _ in range(min(count, 1100) if len(text) > 8 else count)]
    array = packed(b"items") + struct.pack("<IIQ", 9, 8, len(items)) + b"".join(map(packed, items))
    path = tmp_path_factory.mktemp("strings") / "m.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + array + packed(b"after") + struct.pack("<II", 4, 7))
    metadata = header.read_metadata(path)
    assert (list(metadata["items"]), metadata["after"]) == ([item.decode() for item in items], 7)
