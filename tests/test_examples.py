import runpy

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_the_rules_files_fill_transformers_models(tf, name):
    import torch
    import transformers

    example = runpy.run_path(str(ROOT / "examples" / "hub_models.py"))
    sizes = {"vocab_size": 50, "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    if name == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    else:
        model = transformers.BertForPreTraining(
            transformers.BertConfig(**sizes, intermediate_size=20)
        )
    torch.manual_seed(0)
    for weight in model.parameters():  # biases and norms start alike in every model
        torch.nn.init.normal_(weight)
    report = example["check"](model, example[f"{name}_layout"], f"{name}.toml")
    assert report.restored.keys() == model.state_dict().keys()
    assert len(report.dropped) == 2 * len(list(model.parameters())) + 3


def test_grown_vocabulary(capsys):
    runpy.run_path(str(ROOT / "examples" / "grown_vocabulary.py"))
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "[[3.0, 3.0], [0.5, 0.5], [1.0, 1.0], [2.0, 2.0]]",
        "[[0.0, 0.0, 1.0, 0.0], [0.0, 0.0, 0.0, 1.0]]",
    ]
