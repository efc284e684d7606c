"""The rules files in examples/ give the outputs of the models that they port."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import gpuckpt
import gpuckpt.torch
from gpuckpt import CheckpointError, Rule
from tests.support import ROOT
from tests.test_restoring import problems

EXAMPLES = ROOT / "examples"


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def assert_close(found, expected):
    found = found.detach() if isinstance(found, torch.Tensor) else found
    assert np.std(expected) > 0.01
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


def saved(tf, folder, model, **others):
    """Biases and norms start alike everywhere, so all weights are drawn anew."""
    rng = np.random.default_rng(0)
    for weight in (weight for each in (model, *others.values()) for weight in each.weights):
        drawn = rng.normal(0, 0.2, weight.shape)
        weight.assign(np.exp(drawn) if "variance" in weight.path else drawn)
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    return tf.train.Checkpoint(model=model, **others).write(str(folder / "m"))


@pytest.fixture
def layers(tf):
    tf.keras.backend.clear_session()  # which starts the layers' names afresh
    return tf.keras.layers


@pytest.fixture
def cnn(tf, layers, tmp_path):
    stack = [
        tf.keras.Input((7, 7, 3)),
        layers.Conv2D(8, 3, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.DepthwiseConv2D(3, depth_multiplier=2),
        layers.Conv2DTranspose(64, 3),
        layers.Flatten(),
        layers.Dense(10, "relu"),
        layers.Dense(10),
    ]
    model, images = tf.keras.Sequential(stack), normal(2, 7, 7, 3)
    return saved(tf, tmp_path, model), images, model(images).numpy()


def torch_cnn():
    model = nn.Sequential()
    for name, module in {
        "conv2d": nn.Conv2d(3, 8, 3, padding=1),
        "batch_normalization": nn.BatchNorm2d(8, eps=1e-3),
        "relu": nn.ReLU(),
        "depthwise_conv2d": nn.Conv2d(8, 16, 3, groups=8),
        "conv2d_transpose": nn.ConvTranspose2d(16, 64, 3),
        "flatten": nn.Flatten(),
        "dense": nn.Linear(7 * 7 * 64, 10),
        "relu_1": nn.ReLU(),
        "dense_1": nn.Linear(10, 10),
    }.items():
        model.add_module(name, module)
    return model.eval()


def test_a_cnn(cnn):
    path, images, expected = cnn
    gpuckpt.torch.restore(model := torch_cnn(), path, EXAMPLES / "keras_cnn.toml")
    assert_close(model(torch.tensor(images).permute(0, 3, 1, 2)), expected)
    with pytest.raises(CheckpointError, match="wrong for a dense layer after a flatten"):
        gpuckpt.torch.restore(model, path, Rule(None, "dense.weight", variable=".*/dense/kernel"))


def test_a_renumbered_layer_after_a_flatten_is_not_merely_transposed(tmp_path):
    gpuckpt.save(tmp_path / "m", {"dense_2/kernel": normal(7 * 7 * 64, 2)})
    out = {"dense_2.weight": np.zeros((2, 7 * 7 * 64), "f4")}
    with pytest.warns(UserWarning, match="nothing is restored"):
        gpuckpt.restore(out, tmp_path, EXAMPLES / "keras_cnn.toml", strict=False)


def test_convert_says_which_rules_need_a_model(cnn, tmp_path):
    path, out = cnn[0], tmp_path / "o.safetensors"
    with pytest.raises(CheckpointError, match=r"give reshape the sizes that \[8, 2, 3, 3\]"):
        gpuckpt.convert(path, out, EXAMPLES / "keras_cnn.toml")
    with pytest.raises(CheckpointError, match="a destination that exists, and makes none"):
        gpuckpt.convert(path, out, [Rule(variable=".*"), Rule(None, "bias_hh", fill=0)])


def test_a_converted_model_keeps_its_names(cnn, tmp_path):
    path, images, expected = cnn
    named = tmp_path / "named.safetensors"
    report = gpuckpt.convert(path, named, Rule(variable=".*"), drop_optimizer=True)
    assert "sequential/conv2d/kernel" in report.restored
    gpuckpt.convert(path, tmp_path / "tf", drop_optimizer=True)
    gpuckpt.convert(path, tmp_path / "moved", Rule("model/(.*)", r"net/\1"))
    for copy in (named, tmp_path / "tf", tmp_path / "moved"):
        gpuckpt.torch.restore(model := torch_cnn(), copy, EXAMPLES / "keras_cnn.toml")
        assert_close(model(torch.tensor(images).permute(0, 3, 1, 2)), expected)


def test_a_cnn_for_flax(cnn):
    import jax

    import gpuckpt.jax

    path, x, expected = cnn
    kernels = {"conv2d": (3, 3, 3, 8), "depthwise_conv2d": (3, 3, 1, 16)}
    kernels |= {"conv2d_transpose": (3, 3, 16, 64), "dense": (3136, 10), "dense_1": (10, 10)}
    params = {
        n: {"kernel": np.zeros(s, "f4"), "bias": np.zeros(s[-1], "f4")} for n, s in kernels.items()
    }
    params["batch_normalization"] = {key: np.zeros(8, "f4") for key in ("scale", "bias")}
    stats = {"batch_normalization": {key: np.zeros(8, "f4") for key in ("mean", "var")}}
    tree = jax.eval_shape(lambda: {"params": params, "batch_stats": stats})
    tree = gpuckpt.jax.restore(tree, path, EXAMPLES / "keras_cnn_flax.toml")

    def layer(name, function, *arguments, **options):
        own = tree["params"][name]
        return function(x, own["kernel"], *arguments, **options) + own["bias"]

    # These are the calls that Flax's modules make.
    conv, axes = jax.lax.conv_general_dilated, {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    norm = tree["params"]["batch_normalization"] | tree["batch_stats"]["batch_normalization"]
    x = layer("conv2d", conv, (1, 1), "SAME", **axes)
    x = jax.nn.relu((x - norm["mean"]) / (norm["var"] + 1e-3) ** 0.5 * norm["scale"] + norm["bias"])
    x = layer("depthwise_conv2d", conv, (1, 1), "VALID", feature_group_count=8, **axes)
    x = layer("conv2d_transpose", jax.lax.conv_transpose, (1, 1), "VALID").reshape(2, -1)
    x = jax.nn.relu(layer("dense", jax.numpy.dot))
    assert_close(layer("dense_1", jax.numpy.dot), expected)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_recurrent_layers(tf, layers, tmp_path, kind):
    name, x = kind.lower(), normal(2, 5, 6)
    stack = [getattr(layers, kind)(128, return_sequences=True) for _ in range(2)]
    theirs = tf.keras.Sequential([tf.keras.Input((5, 6)), *stack])
    first, second = (getattr(nn, kind)(width, 128, batch_first=True) for width in (6, 128))
    ours = nn.ModuleDict({name: first, f"{name}_1": second})
    gpuckpt.torch.restore(ours, saved(tf, tmp_path, theirs), EXAMPLES / f"keras_{name}.toml")
    assert_close(second(first(torch.tensor(x))[0])[0], theirs(x))


def test_bidirectional_layers(tf, layers, tmp_path):
    x = normal(2, 5, 6)
    stack = [layers.Bidirectional(layers.LSTM(3, return_sequences=True)) for _ in range(2)]
    theirs = tf.keras.Sequential([tf.keras.Input((5, 6)), *stack])
    first, second = (nn.LSTM(6, 3, batch_first=True, bidirectional=True) for _ in range(2))
    ours = nn.ModuleDict({"bidirectional": first, "bidirectional_1": second})
    gpuckpt.torch.restore(ours, saved(tf, tmp_path, theirs), EXAMPLES / "keras_bilstm.toml")
    assert_close(second(first(torch.tensor(x))[0])[0], theirs(x))


@pytest.mark.parametrize("scope", ["", "net", "train"])
def test_the_recipe_for_tf1_averages(tf, tmp_path, scope):
    recipe = re.search(r"(?s)def averages.*?\n\n\n", (ROOT / "docs/recipes.md").read_text())[0]
    exec(recipe, namespace := {"re": re, "Rule": Rule})
    averages, v1, out = namespace["averages"], tf.compat.v1, tmp_path / "o.safetensors"
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.get_variable("net/w", initializer=1.0)
        v1.get_variable("net/moving_mean", initializer=7.0)
        with v1.variable_scope(scope):
            update = tf.train.ExponentialMovingAverage(0.5).apply([weight])
        for step in (v1.global_variables_initializer(), weight.assign(3.0), update):
            session.run(step)
        path = v1.train.Saver().save(session, str(tmp_path / "m"))
    with gpuckpt.open(path) as ckpt:
        gpuckpt.convert(ckpt, out, averages(ckpt, scope and f"{scope}/"))
        with pytest.raises(ValueError, match="check the scope"):
            averages(ckpt, "" if scope else "net/")
    assert gpuckpt.load(out, device="cpu") == {"net/w": 2.0, "net/moving_mean": 7.0}


def test_a_tf1_lstm(tf, tmp_path):
    x, kernel, bias = normal(5, 2, 6), normal(6 + 128, 512) / 8, normal(512)
    stored = {"rnn/lstm_cell/kernel": kernel, "rnn/lstm_cell/bias": bias}
    gpuckpt.save(tmp_path / "m", stored, partitions={"rnn/lstm_cell/kernel": (2, 3)})
    state, peephole = np.zeros((2, 128), "f4"), np.zeros(128, "f4")
    unused = {"cs_prev": state, "h_prev": state, "wci": peephole, "wcf": peephole, "wco": peephole}
    expected = tf.raw_ops.BlockLSTM(seq_len_max=5, x=x, w=kernel, b=bias, cell_clip=-1, **unused).h
    model = nn.ModuleDict({"rnn": nn.LSTM(6, 128, device="meta")})
    gpuckpt.torch.restore(model, tmp_path, EXAMPLES / "tf1_lstm.toml")
    assert_close(model["rnn"](torch.tensor(x))[0], expected)


def test_attention(tf, layers, tmp_path):
    inputs, (query, memory) = [tf.keras.Input((5, 12)) for _ in "qm"], normal(2, 3, 5, 12) * 3
    theirs = tf.keras.Model(inputs, layers.MultiHeadAttention(3, 4)(*inputs))
    attention = nn.MultiheadAttention(12, 3, batch_first=True)
    ours = nn.ModuleDict({"multi_head_attention": attention})
    gpuckpt.torch.restore(ours, saved(tf, tmp_path, theirs), EXAMPLES / "keras_attention.toml")
    found, _ = attention(*map(torch.tensor, (query, memory, memory)))
    assert_close(found, theirs([query, memory]))


def test_a_name_that_a_clone_shares(tf, layers, tmp_path):
    inputs = tf.keras.Input((3,))
    model = tf.keras.Model(inputs, layers.Dense(2, use_bias=False)(inputs))
    path = saved(tf, tmp_path, model, ema=(clone := tf.keras.models.clone_model(model)))
    out, rule = {"dense": np.zeros((3, 2), "f4")}, Rule(target=r"\1", variable="(.*)/kernel")
    assert "are each called 'dense/kernel'" in problems(out, path, rule, strict=False)
    for dropped, kept in [("ema/.*", model), ("model/.*", clone)]:
        gpuckpt.restore(out, path, [Rule(dropped, drop=True), rule])
        assert np.array_equal(out["dense"], kept.weights[0])
    gpuckpt.convert(path, tmp_path / "ema.safetensors", rule, include="ema/.*")
    assert np.array_equal(gpuckpt.load(tmp_path / "ema.safetensors")["dense"], clone.weights[0])
    assert "it is the variable 'dense/kernel'" in problems(out, path)
    assert "give variable in place of source" in problems(out, path, Rule("dense/kernel", "dense"))
    assert "did you mean 'dense/kernel'" in problems(out, path, Rule(variable="dense/kernal"))


def metas_logits(weights, tokens, heads):
    """One layer of Llama, whose rotary embedding takes neighbours as complex numbers."""

    def normed(x, name):
        return nn.functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-6)

    def linear(x, name):
        return x @ weights[f"layers.0.{name}.weight"].T

    def rotated(x):
        angles = torch.outer(torch.arange(len(tokens)), 1e4 ** -(torch.arange(0, size, 2) / size))
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)

    x = weights["tok_embeddings.weight"][tokens]
    size, y = x.shape[1] // heads, normed(x, "layers.0.attention_norm")
    q, k, v = (linear(y, f"attention.w{n}").unflatten(1, (-1, size)).transpose(0, 1) for n in "qkv")
    attend = nn.functional.scaled_dot_product_attention
    y = attend(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
    x = x + linear(y.transpose(0, 1).flatten(1), "attention.wo")
    y = normed(x, "layers.0.ffn_norm")
    y = nn.functional.silu(linear(y, "feed_forward.w1")) * linear(y, "feed_forward.w3")
    return normed(x + linear(y, "feed_forward.w2"), "norm") @ weights["output.weight"].T


def test_llama(tmp_path, cli):
    import transformers

    torch.manual_seed(0)
    dim, tokens = 4096, torch.tensor([3, 1, 4, 1, 5, 9])
    layer = {"attention.wq": (dim, dim), "attention.wo": (dim, dim), "feed_forward.w2": (dim, 8)}
    layer |= {f"attention.w{n}": (256, dim) for n in "kv"}
    layer |= {f"feed_forward.w{n}": (8, dim) for n in "13"}
    layer |= {"attention_norm": (dim,), "ffn_norm": (dim,)}
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"tok_embeddings": (16, dim), "output": (16, dim), "norm": (dim,)}
    weights = {
        f"{name}.weight": torch.randn(shape) / (shape[1] ** 0.5 if shape[1:] else 1)
        for name, shape in shapes.items()
    }
    for rank in range(2):
        own = {
            name: w.chunk(2, int(".wo." in name or ".w2." in name))[rank].clone()
            if w.ndim > 1
            else w
            for name, w in weights.items()
        }
        torch.save(own, tmp_path / f"consolidated.0{rank}.pth")
    options = "--axes", EXAMPLES / "llama3_axes.toml", "--rules", EXAMPLES / "llama.toml"
    out = tmp_path / "hub" / "model.safetensors"
    assert cli("convert", tmp_path / "consolidated.*.pth", out, *options)[0] == 0
    sizes = {"vocab_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    transformers.LlamaConfig(**sizes, num_key_value_heads=2).save_pretrained(out.parent)
    model = transformers.LlamaForCausalLM.from_pretrained(out.parent)
    assert_close(model(tokens[None]).logits[0], metas_logits(weights, tokens, 32).numpy())


@pytest.mark.parametrize("dim", [2048, 3072, 5120, 8192, 16384])
def test_llamas_of_other_sizes_are_refused(tmp_path, dim):
    torch.save(
        {"layers.0.attention.wq.weight": torch.zeros(()).expand(dim, dim)}, tmp_path / "m.pt"
    )
    with pytest.raises(CheckpointError, match="does not split the axes"):
        gpuckpt.convert(tmp_path / "m.pt", tmp_path / "o", EXAMPLES / "llama.toml")
