"""Restore original-layout TensorFlow checkpoints of GPT-2 and BERT into transformers models.

    python examples/hub_models.py

It needs tensorflow, torch and transformers, and downloads both models from the Hugging Face hub.
TensorFlow writes their weights under the original names, partitioned and with Adam slots. The
rules files beside this script then fill fresh models, whose outputs must equal the hub models'.
"""

import re
import tempfile
from pathlib import Path

import numpy as np
import torch._dynamo  # before TensorFlow, after which Triton crashes as it is imported
import transformers

# isort: split
import tensorflow as tf

import gpuckpt.torch

HERE = Path(__file__).parent


def gpt2_layout(model):
    for name, weight in model.transformer.named_parameters():
        *scope, kind = re.sub(r"^h\.", "h", name).split(".")
        array = weight.detach().numpy()
        if scope[0] in ("wte", "wpe"):
            yield f"model/{scope[0]}", array
        else:
            letter = "b" if kind == "bias" else "g" if array.ndim == 1 else "w"
            yield "/".join(["model", *scope, letter]), array[None] if letter == "w" else array


def bert_layout(model):
    for name, weight in model.named_parameters():
        *scope, kind = name.replace(".layer.", ".layer_").split(".")
        array = weight.detach().numpy()
        if scope[-1].endswith("_embeddings"):
            yield "/".join(scope), array
        elif scope[-1] == "LayerNorm":
            yield "/".join([*scope, "gamma" if kind == "weight" else "beta"]), array
        elif scope[-1] in ("predictions", "seq_relationship"):
            yield "/".join([*scope, "output_weights" if kind == "weight" else "output_bias"]), array
        else:
            yield "/".join([*scope, "kernel" if kind == "weight" else "bias"]), array.T


def write_with_tensorflow(prefix, variables):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        values = []
        for name, array in variables:
            axis = array.ndim - 1
            parts = 3 if array.ndim > 1 else 1
            partitioner = v1.fixed_size_partitioner(parts, axis)
            variable = v1.get_variable(
                name, array.shape, "float32", tf.zeros, partitioner=partitioner
            )
            values += zip(variable, np.array_split(array, parts, axis))
        v1.train.AdamOptimizer().apply_gradients(
            [(tf.zeros_like(part), part) for part, _ in values],
            v1.train.get_or_create_global_step(),
        )
        session.run(v1.global_variables_initializer())
        session.run(
            [part.initializer for part, _ in values],
            {part.initializer.inputs[1]: value for part, value in values},
        )
        v1.train.Saver(sharded=True).save(session, prefix, write_meta_graph=False)


def check(original, layout, rules):
    """Restore `original`'s weights into a fresh model, by way of a TensorFlow checkpoint."""
    fresh = type(original)(original.config)
    with tempfile.TemporaryDirectory() as folder:
        write_with_tensorflow(f"{folder}/model.ckpt", layout(original))
        report = gpuckpt.torch.restore(fresh, folder, rules=HERE / rules)
    tokens = torch.arange(12).reshape(2, 6) * 7 % original.config.vocab_size
    with torch.no_grad():
        wanted, found = original.eval()(tokens), fresh.eval()(tokens)
    outputs = [key for key, value in wanted.items() if isinstance(value, torch.Tensor)]
    if not all(torch.equal(wanted[key], found[key]) for key in outputs):
        raise SystemExit(f"the outputs differ with {rules}")
    print(f"{type(original).__name__}: equal {', '.join(outputs)}\n{report}\n")
    return report


if __name__ == "__main__":
    gpt2 = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    check(gpt2, gpt2_layout, "gpt2.toml")
    bert = transformers.BertForPreTraining.from_pretrained("google-bert/bert-base-uncased")
    check(bert, bert_layout, "bert.toml")
