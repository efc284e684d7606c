import json
import random
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, GenerationConfig
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import gpuckpt
from bench.pretrained import quantise
from gpuckpt import CheckpointError, engine
from gpuckpt.api.checkpoint import reading
from gpuckpt.core.columns import column, filled
from gpuckpt.devices import HOST, choose
from gpuckpt.transformers import from_pretrained, loading, tracing
from gpuckpt.transformers.names import Names
from gpuckpt.transformers.placements import NotACopyError
from tests.sweep import compare, differences, tiny_model
from tests.test_torch import lent, place  # noqa: F401

TOKENS = torch.tensor([[5, 17, 3, 200, 41, 9]])


def same(path, model_class=AutoModelForCausalLM, streams=False, **options):
    result = compare(model_class, path, **options)
    assert result.differences == []
    assert bool(result.streamed) == streams, result.streamed
    return result


def assert_same_outputs(result):
    tokens = TOKENS.to(result.ours.device)
    with torch.no_grad():
        ours, theirs = (model(tokens, use_cache=False)[0] for model in (result.ours, result.theirs))
    assert ours.isfinite().all()
    torch.testing.assert_close(ours, theirs)


@pytest.fixture
def saved(tmp_path):
    def save(model_type, edit=None, **changes):
        tiny_model(model_type, **changes).save_pretrained(folder := tmp_path / model_type)
        if edit:
            tensors = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}
            edit(tensors)
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return save


@pytest.mark.parametrize(
    "model_type",
    ["gpt2", "gpt_neox", "gemma2", "mamba", "mixtral", "deepseek_v3", "gpt_oss", "granitemoe"],
)
def test_a_model_is_the_one_that_transformers_gives(saved, model_type):
    folder = saved(model_type)
    assert_same_outputs(same(folder))
    same(folder, dtype=torch.float16)  # some modules then stay in float32


@pytest.mark.parametrize("model_type", ["dinov3_vit", "kimi_k25", "qwen3_vl_moe", "lara_mini"])
def test_conversions_that_split_and_reorder(tmp_path, model_type):
    tiny_model(model_type, AutoModel).save_pretrained(tmp_path)
    same(tmp_path, AutoModel, dtype=torch.bfloat16)


def test_both_backends(saved, place, tiny_chunks):  # noqa: F811
    assert_same_outputs(same(saved("qwen3_moe"), dtype="bfloat16", device_map=place))


def test_a_hub_model_at_a_revision():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert_same_outputs(same(name, AutoModel, revision="main"))


def test_the_comparison_notices_differences(saved):
    ours, theirs, *_ = same(saved("gpt2"))
    ours.lm_head.weight = torch.nn.Parameter(ours.lm_head.weight.detach().clone())
    ours.transformer.ln_f.bias.data[3] += 1
    found = set(differences(ours.train(), theirs))
    assert found == {"modules", "lm_head.weight", "transformer.ln_f.bias's values"}


def test_shards_variants_subfolders_and_generation_config(tmp_path):
    folder = tmp_path / "inner"
    model = tiny_model("mixtral")
    model.generation_config = GenerationConfig(do_sample=True, top_k=7)
    model.save_pretrained(folder, max_shard_size="1MB")
    model.half().save_pretrained(other := tmp_path / "half", variant="fp16", max_shard_size="1MB")
    for file in other.glob("*fp16*"):
        file.rename(folder / file.name)
    whole = same(tmp_path, subfolder="inner").ours
    half = same(tmp_path, subfolder="inner", variant="fp16").ours
    assert whole.generation_config.top_k == 7
    assert not torch.equal(whole.lm_head.weight, half.lm_head.weight)


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])
def test_a_pickled_model(saved, model_type):
    folder = saved(model_type)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    assert_same_outputs(same(folder, use_safetensors=False))


def test_other_heads_prefixes_and_sizes(saved, tmp_path):
    folder = saved("llama")
    same(folder, transformers.LlamaForSequenceClassification, num_labels=3)
    same(folder, AutoModel).ours.save_pretrained(tmp_path / "base")
    same(tmp_path / "base")
    same(folder, vocab_size=400, ignore_mismatched_sizes=True)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        from_pretrained(AutoModelForCausalLM, folder, vocab_size=400)


def test_key_mapping(saved):
    def rename(tensors):
        tensors["head.weight"] = tensors.pop("lm_head.weight")

    folder = saved("llama", rename)
    model = same(folder, key_mapping={"^head": "lm_head"}).ours
    assert torch.equal(model.lm_head.weight, load_file(folder / "model.safetensors")["head.weight"])


def test_saving_gives_back_the_stored_layout(saved, tmp_path):
    folder = saved("mixtral")
    from_pretrained(AutoModelForCausalLM, folder).save_pretrained(tmp_path / "again")
    again = load_file(tmp_path / "again/model.safetensors")
    torch.testing.assert_close(again, load_file(folder / "model.safetensors"), rtol=0, atol=0)


def test_a_lost_expert_is_an_error(saved):
    folder = saved(
        "qwen3_moe", lambda each: each.pop("model.layers.1.mlp.experts.4.up_proj.weight")
    )
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        from_pretrained(AutoModelForCausalLM, folder)


def test_a_short_file_is_an_error(saved):
    file = saved("llama") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        from_pretrained(AutoModelForCausalLM, file.parent)


@pytest.mark.parametrize("stored", [torch.float32, torch.float64], ids=["copied", "streamed"])
def test_overflow(saved, stored):
    def enlarge(tensors):
        tensors["model.norm.weight"] = tensors["model.norm.weight"].to(stored) * 1e6

    folder = saved("llama", enlarge)
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight.*allow_overflow"):
        from_pretrained(AutoModelForCausalLM, folder, dtype=torch.float16)
    ours = from_pretrained(AutoModelForCausalLM, folder, dtype=torch.float16, allow_overflow=True)
    assert not [*differences(ours, AutoModelForCausalLM.from_pretrained(folder, dtype="float16"))]


def test_what_is_not_a_copy_is_streamed_and_reported(saved, caplog):
    def widen(tensors):
        tensors.update({n: t.double() for n, t in tensors.items() if ".0.mlp.experts." in n})

    result = same(saved("qwen3_moe", widen), streams=True, dtype=torch.bfloat16)
    experts = "model.layers.0.mlp.experts"
    assert set(result.streamed) == {f"{experts}.down_proj", f"{experts}.gate_up_proj"}
    assert "slower path for 2 of the weights, since it casts torch.float64" in caplog.text


def test_another_release_streams_everything(saved, monkeypatch):
    monkeypatch.setattr(loading, "TESTED", "4.0")
    same(saved("mixtral"), streams=True, dtype=torch.bfloat16)


def test_offloading_to_disk(saved, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    result = same(saved("mixtral"), streams=True, device_map=places, offload_folder=tmp_path / "o")
    assert_same_outputs(result)


@pytest.mark.parametrize(("model_type", "block"), [("llama", (1, 32)), ("qwen3_moe", (8, 16))])
def test_float8(saved, tmp_path, model_type, block, place):  # noqa: F811
    quantise(saved(model_type), tmp_path / "float8", block)
    for dtype in (torch.float32, torch.bfloat16):
        assert_same_outputs(same(tmp_path / "float8", dtype=dtype, device_map=place))


def test_float8_that_stays_quantised(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    quantise(saved("qwen3_moe"), folder := tmp_path / "float8", (16, 16))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["dequantize"] = False
    (folder / "config.json").write_text(json.dumps(config))
    experts = same(folder).ours.model.layers[0].mlp.experts
    assert experts.gate_up_proj.dtype == torch.float8_e4m3fn


def test_a_model_with_its_own_code(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    folder = saved("llama")
    (folder / "own.py").write_text(
        "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "own.Own"}
    (folder / "config.json").write_text(json.dumps(config))
    assert type(same(folder).ours).__name__ == "LlamaForCausalLM"
    assert type(same(folder, trust_remote_code=True).ours).__name__ == "Own"
    counts = []
    options = {"trust_remote_code": True, "progress": lambda done, total: counts.append(done)}
    from_pretrained(AutoModelForCausalLM, folder, **options)
    assert counts


@pytest.mark.parametrize("option", [{"gguf_file": "a"}, {"tp_size": 2}, {"weights_only": False}])
def test_refused_options(option, tmp_path):
    with pytest.raises(ValueError, match=next(iter(option))):
        from_pretrained(AutoModelForCausalLM, tmp_path, **option)


def test_wrong_arguments(saved):
    with pytest.raises(TypeError, match="model class"):
        from_pretrained("gpt2", AutoModel)
    with pytest.raises(TypeError, match="dtipe"):
        from_pretrained(AutoModelForCausalLM, saved("llama"), dtipe="float16")


def test_patterns_that_pick_numbers_see_every_name():
    stored = [f"a.{number}.w" for number in sorted(range(30), key=str)]
    merge = WeightConverter("a.*.w", "all", [None])
    state = dict.fromkeys(["all", "shared"], 0)
    for renamings, lone in [([], []), ([WeightRenaming(r"a\.17\.w", "shared")], [17])]:
        groups = Names(stored, [*renamings, merge], "", state).groups
        merged = [stored[row] for row in groups["all"].sources()]
        assert merged == [f"a.{number}.w" for number in range(30) if number not in lone]


@pytest.mark.parametrize(
    "step", [lambda t: t * 2, lambda t: t.view(torch.int32), lambda t: t.half().float()]
)
def test_changes_of_value_are_not_taken_for_copies(step):
    with pytest.raises(NotACopyError):
        step(tracing.stored(0, (4, 6), torch.float32))


def _random_step(rng, shape):
    axis, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    start = rng.randrange(shape[axis])
    length = rng.randint(1, shape[axis] - start)
    factor = rng.choice([each for each in range(1, 13) if shape[axis] % each == 0])
    return rng.choice(
        [
            lambda t: t.transpose(axis, other).contiguous(),
            lambda t: t.transpose(axis, other).reshape(shape),
            lambda t: t.narrow(axis, start, length),
            lambda t: t.reshape(*shape[:axis], factor, -1, *shape[axis + 1 :]),
            lambda t: t.flatten(min(axis, other), max(axis, other)),
            lambda t: torch.cat(t.chunk(factor, axis)[::-1], axis),
            lambda t: torch.stack([t, t], axis - len(shape)),
        ]
    )


def test_traced_operations_move_what_torch_moves(tmp_path, device):
    values = torch.arange(12 * 4 * 6, dtype=torch.float32).view(12, 4, 6)
    gpuckpt.save(tmp_path / "t.safetensors", {"t": values.numpy()})
    rng, copies, remapped = random.Random(0), 0, 0
    with reading(tmp_path / "t.safetensors") as catalog:
        for _ in range(300):
            expected, traced = values, tracing.stored(0, tuple(values.shape), values.dtype)
            try:
                for _ in range(rng.randint(1, 5)):
                    step = _random_step(rng, expected.shape)
                    expected, traced = step(expected), step(traced)
                layout = engine.Layout.dense(choose(device), tuple(traced.shape), np.dtype("f4"))
                views = [each.view(layout.strides) for each in traced.placements]
            except NotACopyError:
                continue
            zeros, targets = filled(len(views)), engine.Targets([layout], column([0]))
            requests = engine.Requests(zeros, zeros, np.arange(len(views)), views)
            engine.execute(engine.select(catalog, zeros), requests, targets, True)
            (found,) = targets.results()
            np.testing.assert_array_equal(found if layout.device is HOST else found.get(), expected)
            copies += 1
            remapped += any(view.remap for view in views)
    assert copies > 200
    assert remapped > 10
