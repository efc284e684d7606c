"""Compares `gpuckpt.transformers.from_pretrained` with transformers' own, model by model.

    python -m tests.sweep [SET or MODEL_TYPE or REPOSITORY ...]

The sets are `causal`, every causal language model that builds from a tiny config; `others`, the
same for the other models whose checkpoints transformers converts; and `hub`. All run by default.
"""

import contextlib
import copy
import logging
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from gpuckpt.transformers import from_pretrained

CAUSAL = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
HUB = {
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    "sentence-transformers/all-mpnet-base-v2": "AutoModel",
    "intfloat/e5-small-v2": "AutoModel",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "AutoModelForSequenceClassification",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "google/flan-t5-small": "AutoModelForSeq2SeqLM",
    "distilbert/distilbert-base-uncased": "AutoModelForMaskedLM",
    "google-bert/bert-base-uncased": "AutoModelForSequenceClassification",
    "FacebookAI/roberta-base": "AutoModelForMaskedLM",
    "dslim/bert-base-NER": "AutoModelForTokenClassification",
    "distilbert/distilbert-base-cased-distilled-squad": "AutoModelForQuestionAnswering",
    "microsoft/resnet-50": "AutoModelForImageClassification",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "facebook/dinov2-small": "AutoModel",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
    "openai/whisper-base": "AutoModelForSpeechSeq2Seq",
    "facebook/wav2vec2-base-960h": "AutoModelForCTC",
}

_SIZES = {
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts n_groups "
    "mamba_n_groups linear_num_key_heads num_query_groups",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads "
    "linear_num_value_heads index_n_heads num_hidden_layers n_layer n_layers num_layers "
    "decoder_layers encoder_layers depth",
    1: "n_group topk_group first_k_dense_replace",
    # More than ten, so that the order of names is not that of their numbers.
    12: "num_experts num_local_experts n_routed_experts moe_num_experts",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    16: "head_dim v_head_dim kv_lora_rank q_lora_rank mamba_d_head mamba_head_dim d_head "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input",
    48: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size",
    64: "hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size",
    96: "intermediate_size ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size",
    320: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions",
}
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()}
# What some models' default configs lack, or need in other proportions.
_HEAD_SIZE = {"head_dim": 16}
_NEEDS = {
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2},
        "ffn_config": {"hidden_size": 64},
    },
    "deepseek_v3": {"num_key_value_heads": 4, "head_dim": 8},
    "dots1": {"n_routed_experts": 12, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": None, "num_key_value_heads": 4},
    "esm": {"vocab_size": 320, "pad_token_id": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "hunyuan_v1_dense": _HEAD_SIZE,
    "hunyuan_v1_moe": _HEAD_SIZE,
    "inkling2_loop_text": {"unpadded_vocab_size": 300},
    "inkling2_text": {"unpadded_vocab_size": 300},
    "kolibri1_1": {"index_layers": None, "layer_types": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": _HEAD_SIZE,
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "zaya": {"num_experts_per_tok": 1},
}
_DEPTHS = {"num_hidden_layers", "n_layer", "n_layers", "num_layers"}
_HEADS = {name for name in _TINY if "head" in name or "group" in name}
_MOST_PARAMETERS = 40_000_000


def _shrunk(config: dict, kept: set[str]) -> dict:
    result, depth = {}, config.get("num_hidden_layers")
    for key, value in config.items():
        if isinstance(value, dict):
            value = _shrunk(value, kept)
        elif key in _TINY and key not in kept and type(value) is int:
            value = _TINY[key]
        elif str(key).endswith("_token_id") and type(value) is int and value >= _TINY["vocab_size"]:
            value = 1
        elif isinstance(value, list) and len(value) == depth and not kept & _DEPTHS:
            value = value[: _TINY["num_hidden_layers"]]
        result[key] = value
    return result


def tiny_model(model_type: str, auto_class=AutoModelForCausalLM, **changes):
    """Build a small model, in which no two weights are alike. Some need their depth or heads."""
    default = AutoConfig.for_model(model_type)
    changes, errors = _NEEDS.get(model_type, {}) | changes, []
    for kept in (set(), _DEPTHS, _HEADS, _DEPTHS | _HEADS):
        try:
            config = type(default).from_dict(_shrunk(default.to_dict(), kept) | changes)
            with torch.device("meta"):
                size = auto_class.from_config(copy.deepcopy(config)).num_parameters()
            if size > _MOST_PARAMETERS:
                raise ValueError(f"it still has {size:,} parameters")
            torch.manual_seed(0)
            model = auto_class.from_config(config)
            break
        except Exception as error:
            errors.append(error)
    else:
        raise errors[0]
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(torch.rand(tensor.shape) / 50)
    return model


def _tensors(model) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )


def _describe(model) -> dict:
    facts = {
        "class": type(model),
        "attributes": sorted(vars(model)),
        "modules": [
            (name, repr(type(each)), each.training) for name, each in model.named_modules()
        ],
        "config": model.config.to_json_string(use_diff=False),
        "generation config": getattr(model, "generation_config", None),
        "conversions": repr(getattr(model, "_weight_conversions", None)),
        "device map": getattr(model, "hf_device_map", None),
    }
    first_names: dict[int, str] = {}
    for name, tensor in _tensors(model).items():
        tie = first_names.setdefault(id(tensor), name)
        facts[name] = type(tensor), tensor.shape, tensor.dtype, tensor.device, tie
        facts[f"{name}'s gradient"] = tensor.requires_grad
    return facts


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def differences(ours, theirs) -> Iterator[str]:
    found, expected = _describe(ours), _describe(theirs)
    yield from (key for key in found | expected if found.get(key) != expected.get(key))
    own = _tensors(ours)
    for name, tensor in _tensors(theirs).items():
        if name in own and not tensor.is_meta and not torch.equal(_bits(own[name]), _bits(tensor)):
            yield f"{name}'s values"


class Comparison(NamedTuple):
    ours: torch.nn.Module
    theirs: torch.nn.Module
    differences: list[str]
    streamed: dict[str, str]


@contextlib.contextmanager
def _repeatably():
    """Missing weights are drawn at random, and a few that transformers never sets become NaN."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.manual_seed(1)
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


class PeerError(Exception):
    """transformers cannot load the model either."""


def compare(model_class, name, **options) -> Comparison:
    options["output_loading_info"] = True
    try:
        with _repeatably():
            theirs, expected = model_class.from_pretrained(name, **copy.deepcopy(options))
    except Exception as error:
        raise PeerError(repr(error)) from error
    with _repeatably():
        ours, info = from_pretrained(model_class, name, **options)
    streamed = info.pop("streamed")
    found = [*differences(ours, theirs), *["loading info"] * (info != expected)]
    return Comparison(ours, theirs, found, streamed)


def _outcome(name: str, folder: Path) -> tuple[str, str]:
    if name in HUB:
        model_class, path = getattr(transformers, HUB[name]), name
    else:
        model_class = AutoModelForCausalLM if name in CAUSAL else AutoModel
        try:
            model = tiny_model(name, model_class)
            model.save_pretrained(path := folder)
        except Exception as error:
            return "not built", repr(error)
        if model.config.model_type != name:  # only a part of it, which no Auto class loads
            model_class = type(model)
    reasons = set()
    for dtype in ("auto", torch.bfloat16):
        try:
            result = compare(model_class, path, dtype=dtype)
        except PeerError as error:
            return "not loaded by transformers", str(error)
        except Exception as error:
            return "FAILED", repr(error)
        if result.differences:
            return "DIFFERENT", ", ".join(result.differences)
        reasons.update(result.streamed.values())
    return ("equal, on the slower path", "; ".join(sorted(reasons))) if reasons else ("equal", "")


def main(arguments: list[str]) -> int:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    converted = filter(get_checkpoint_conversion_mapping, MODEL_MAPPING_NAMES)
    others = [name for name in converted if name not in CAUSAL]
    sets = {"causal": CAUSAL, "others": others, "hub": list(HUB)}
    counts: Counter[str] = Counter()
    for argument in arguments or sets:
        for name in sets.get(argument, [argument]):
            with tempfile.TemporaryDirectory() as folder:
                outcome, detail = _outcome(name, Path(folder))
            counts[outcome] += 1
            print(f"{name:50} {outcome}  {detail[:200]}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for outcome, count in counts.most_common():
        print(f"{count:4} {outcome}")
    return int(counts["FAILED"] + counts["DIFFERENT"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
