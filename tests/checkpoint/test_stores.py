"""Test finding GGUF files in a folder, and in Ollama's and LM Studio's stores."""

import json
from itertools import product

import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st
from support.gguf_text import add_blob, ollama_manifest, save_gguf, write_manifest
from support.running import run

import unembed
from unembed.api import inventory
from unembed.checkpoint import gguf_names
from unembed.checkpoint.locate import locate
from unembed.cli.options import model_names
from unembed.systems.resources import format_bytes
from unembed.views.models import total_lines

REPOSITORY = [
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "README.md",
    "m-IQ4_XS.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.q8_0.gguf",
    "mmproj-F16.gguf",
]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder, Hub cache, current folder and cache."""
    for name in ("HOME", "USERPROFILE", "UNEMBED_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("tag", "expected"),
    [("", [4]), ("Q8_0", [6]), ("bf16", [0, 1]), ("UD-Q4_K_XL", [5]), ("Q4_K_XL", [5]), ("m-IQ4_XS.gguf", [3])],
)
def test_a_tag_names_a_file_as_in_llama_cpp(tag, expected):
    assert gguf_names.choose("repo", REPOSITORY, tag) == [REPOSITORY[i] for i in expected]


@pytest.mark.parametrize("tag", ["F16", "Q4", "Q4_XS", ".*"])
def test_a_tag_matches_neither_a_part_of_another_nor_a_projector(tag):
    with pytest.raises(unembed.InputError, match="Its tags are BF16, IQ4_XS, Q4_K_M, UD-Q4_K_XL, q8_0"):
        gguf_names.choose("repo", REPOSITORY, tag)


NAME_PARTS = ["", "a/"], ["m", "n", "mmproj"], ["", "-UD", "-F16"], ["", "-Q4", ".q4", "-F16"], ["", "-00001-of-00001"]


@given(st.sets(st.sampled_from(["".join(parts) + ".gguf" for parts in product(*NAME_PARTS)])))
def test_every_file_has_a_tag_that_selects_it(names):
    for name in names:
        assert gguf_names.matching(names, gguf_names.tag_of(name, names)) == name


def test_a_folder_runs_its_only_model_and_any_part_names_a_split_file(tmp_path):
    save_gguf(tmp_path / "m.gguf", tensors_in_a_part=6)
    (tmp_path / "mmproj-m.gguf").write_text("a projector")
    parts = tuple(tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2))
    assert locate(tmp_path).weights == locate(parts[1]).weights == parts
    save_gguf(tmp_path / "other.gguf")
    with pytest.raises(unembed.InputError, match=r"several GGUF files \(m-00001-of-00002.gguf, other.gguf\)"):
        locate(tmp_path)
    parts[1].unlink()
    with pytest.raises(unembed.CheckpointError, match="lacks m-00002-of-00002"):
        locate(parts[0])


def test_safetensors_stay_the_default_in_a_folder(folder):
    save_gguf(folder / "m.gguf")
    assert locate(folder).weights == (folder / "model.safetensors",)


@pytest.mark.parametrize(
    ("place", "names"),
    [
        ("manifests/registry.ollama.ai/library/tiny/latest", ["tiny:latest", "tiny", "ollama.com/library/TINY"]),
        ("manifests-v2/ollama.com/sam/tiny/1b", ["sam/tiny:1b", "registry.ollama.ai/sam/tiny:1b"]),
        ("manifests/hf.co/own/M-GGUF/Q4_K_M", ["hf.co/own/M-GGUF:Q4_K_M", "hf.co/own/m-gguf:q4_k_m"]),
        ("manifests-v2/host%3A5000/own/m/latest", ["host:5000/own/m:latest", "host:5000/own/m"]),
    ],
)
def test_ollamas_names(home, place, names):
    file = save_gguf(home / "m.gguf")
    write_manifest(home / "ollama", ollama_manifest(home / "ollama", file), place)
    for name in names:
        found = locate(f"ollama:{name}")
        assert (found.name, found.weights[0].read_bytes()) == (f"ollama:{names[0]}", file.read_bytes())
    assert locate(found.weights[0]).spec == found.spec  # The blob's own path has no suffix.


def test_a_manifest_list_gives_its_gguf_model_even_if_that_is_split(home):
    store = home / "ollama"
    save_gguf(home / "split/m.gguf", tensors_in_a_part=6)
    parts = sorted((home / "split").iterdir())
    children = [
        {"runner": "mlx", "digest": add_blob(store, ollama_manifest(store, tensor="weights"))},
        {"runner": "llamacpp", "digest": f"sha256:{'0' * 64}"},  # This one was never pulled.
        {"runner": "ggml", "digest": add_blob(store, ollama_manifest(store, *parts))},
    ]
    write_manifest(store, {"manifests": children}, "manifests-v2/ollama.com/library/tiny/latest")
    write_manifest(store, ollama_manifest(store, save_gguf(home / "older.gguf")))
    assert [part.read_bytes() for part in locate("ollama:tiny").weights] == [part.read_bytes() for part in parts]


def test_what_ollama_lacks_or_cannot_be_run_is_reported_and_listed(home):
    store, file = home / "ollama", save_gguf(home / "m.gguf")
    with pytest.raises(unembed.InputError, match="Set OLLAMA_MODELS"):
        locate("ollama:tiny")
    model = "application/vnd.ollama.image.model"
    manifests = {
        "MLX runner": ollama_manifest(store, tensor="weights"),
        "no weights": ollama_manifest(store),
        "an adapter": ollama_manifest(store, file, adapter="lora"),
        "Expecting value": ollama_manifest(store, file, params="not JSON"),
        "digest is malformed": {"layers": [{"mediaType": model, "digest": "../../m.gguf"}]},
        "Pull the model again": {"layers": [{"mediaType": model, "digest": f"sha256:{'0' * 64}"}]},
        "can't be read": {"layers": 7},
    }
    for tag, manifest in enumerate(manifests.values()):
        write_manifest(store, manifest, f"manifests/registry.ollama.ai/library/tiny/{tag}")
    for message, listed in zip(manifests, inventory.list_models(), strict=True):
        assert (message in listed.problem, listed.runnable) == (True, False)
    with pytest.raises(unembed.InputError, match="It has ollama:tiny:0, ollama:tiny:1"):
        locate("ollama:tiny")


@pytest.mark.parametrize("moved", ["nothing", "home", "downloads"])
def test_lm_studios_store_is_found_where_it_was_moved(home, moved):
    store = home / {"nothing": ".lmstudio/models", "home": "elsewhere/models", "downloads": "disk"}[moved]
    if moved != "nothing":
        (home / ".lmstudio-home-pointer").write_text(f"{home / 'elsewhere'}\n")
    if moved == "downloads":
        (home / "elsewhere").mkdir()
        (home / "elsewhere/settings.json").write_text(json.dumps({"downloadsFolder": str(store)}))
    file = save_gguf(store / "own/M-GGUF/m-Q8_0.gguf")
    assert locate("lmstudio:own/M-GGUF").weights == locate("lmstudio:own/m-gguf:q8_0").weights == (file,)


def test_every_store_is_listed_with_shared_files_counted_once_and_none_is_changed(home):
    store, downloads = home / "ollama", home / ".lmstudio"
    file = save_gguf(home / "checkpoints/mine.gguf")
    for tag in ("1b", "latest"):
        write_manifest(store, ollama_manifest(store, file), f"manifests/registry.ollama.ai/library/tiny/{tag}")
    save_gguf(downloads / "models/own/M-GGUF/m-Q8_0.gguf")
    (downloads / "models/own/M-GGUF/mmproj-F16.gguf").write_text("a projector")
    before = contents(store) | contents(downloads)
    unembed.tokenize("The cat", "ollama:tiny")

    listed = inventory.list_models()
    names = ["ollama:tiny:1b", "ollama:tiny:latest", "lmstudio:own/M-GGUF:Q8_0", "lmstudio:own/M-GGUF:mmproj-F16.gguf"]
    assert [model.name for model in listed] == ["checkpoints/mine.gguf", *names]
    assert [model.runnable for model in listed] == [True] * 4 + [False]
    total = file.stat().st_size + sum(map(len, before.values()))
    assert sum(model.disk_bytes - model.shared_bytes for model in listed) == total
    assert format_bytes(total) in "".join(text for text, _ in total_lines(listed, home, 0, 200)[1])
    assert {"mine.gguf", *names} <= set(model_names())

    for name, owner in (("ollama:tiny", "ollama rm"), (names[2], "LM Studio's"), ("mine.gguf", "your own")):
        with pytest.raises(unembed.InputError, match=owner):
            inventory.remove(name)
    assert inventory.clear("ollama:tiny") > 0
    assert contents(store) | contents(downloads) == before


def test_a_file_cut_inside_its_last_tensor_is_listed_as_damaged(home):
    file = save_gguf(home / "checkpoints/mine.gguf")
    file.write_bytes(file.read_bytes()[:-33])
    [listed] = inventory.list_models()
    assert not listed.runnable
    assert "truncated or damaged" in listed.problem


def test_ollamas_name_without_its_prefix_gets_a_hint_and_bash_completes_past_a_colon(home):
    store = home / "ollama"
    manifest = ollama_manifest(store, save_gguf(home / "m.gguf"))
    for tag in ("1b", "8b"):
        write_manifest(store, manifest, f"manifests/registry.ollama.ai/library/tiny/{tag}")
    with pytest.raises(unembed.InputError, match="write ollama:tiny:1b"):
        locate("tiny:1b")
    for typed, expected in (("ollama :", ["tiny:1b", "tiny:8b"]), ("ollama : tiny : 8", ["8b"])):
        words = ["generate", "-m", *typed.split()]
        asking = {"_GENERATE_COMPLETE": "complete_bash", "COMP_WORDS": "\n".join(words)}
        assert run("generate", env=asking | {"COMP_CWORD": str(len(words) - 1)}).out.split() == expected
