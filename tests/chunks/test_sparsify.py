import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jsparse import ChunkLinear, Selection, apply_sparse_updates, chunk_layout, sparse_value_and_grad, sparsify
from jsparse.layers.lora import LoRASpec
from jsparse.layers.spec import LayerSpec
from jsparse.names import named_leaves

X = np.random.default_rng(0).standard_normal((2, 3, 4)).astype("float32")
KEYS = jax.random.split(jax.random.key(0))
NORMAL = nnx.initializers.normal(1.0)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(4, 4, bias_init=NORMAL, rngs=rngs)
        self.blocks = nnx.List([self.first, nnx.Sequential(nnx.Linear(4, 8, use_bias=False, rngs=rngs), jnp.tanh)])
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.heads = nnx.Dict(classes=nnx.Linear(8, 10, rngs=rngs))

    def __call__(self, x):
        return self.heads["classes"](self.attention(self.blocks[1](self.blocks[0](self.first(x)))))


def test_the_defaults_draw_as_pytorch_does_from_the_same_keys():
    layer, rngs = ChunkLinear(4, 6, rngs=nnx.Rngs(3)), nnx.Rngs(3)
    for param in (layer.weight, layer.bias):
        np.testing.assert_array_equal(param[...], jax.random.uniform(rngs.params(), param.shape, float, -0.5, 0.5))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_arguments_of_nnx_linear_give_its_function(dtype):
    options = {"kernel_init": nnx.initializers.lecun_normal(), "bias_init": NORMAL, "dtype": dtype}
    ours, theirs = (kind(4, 6, **options, rngs=nnx.Rngs(0)) for kind in (ChunkLinear, nnx.Linear))
    for x in (X, (3 * X).astype(int)):
        chex.assert_trees_all_equal_dtypes(ours(x), theirs(x))
        chex.assert_trees_all_close(ours(x), theirs(x), atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"param_dtype": jnp.bfloat16}, {"dtype": jnp.bfloat16}])
def test_a_lone_layer_keeps_its_outputs_and_their_types(options):
    theirs = nnx.Linear(4, 6, bias_init=NORMAL, **options, rngs=nnx.Rngs(0))
    ours = sparsify(nnx.clone(theirs))
    assert isinstance(ours, ChunkLinear)
    for dtype in (jnp.float32, jnp.bfloat16, jnp.int32, bool):
        x = jnp.asarray(3 * X, dtype)
        chex.assert_trees_all_equal_dtypes(ours(x), theirs(x))
        chex.assert_trees_all_close(ours(x), theirs(x), atol=1e-6)


def test_a_sparsified_model_has_the_outputs_and_gradients_of_the_original():
    def loss_fn(model):
        return jnp.square(model(X)).mean()

    model = Net()
    assert sparsify(model) is model and model.blocks[0] is model.first
    layout = chunk_layout(model, 2)
    assert [layer.weight for layer in layout.layers] == [
        f"{name}.weight" for name in ("blocks.0", "blocks.1.layers.0", "heads.classes")
    ]
    selection = Selection.from_mask(layout, np.ones(layout.n_chunks, bool))
    value, grads = nnx.jit(sparse_value_and_grad(loss_fn))(model, selection)
    got = named_leaves(apply_sparse_updates(jax.tree.map(jnp.zeros_like, nnx.state(model)), grads, selection))
    got = {name.replace("weight", "kernel"): g.T if name in layout.names else g for name, g in got.items()}
    want_value, want = nnx.jit(nnx.value_and_grad(loss_fn))(Net())
    chex.assert_trees_all_close((value, got), (want_value, named_leaves(want)), atol=1e-5)


@pytest.mark.parametrize("where", [lambda path: path != "heads.classes", lambda _, layer: layer.out_features % 4 == 0])
def test_a_head_that_chunks_do_not_divide_points_to_where_which_leaves_it_out(where):
    with pytest.raises(ValueError, match=r"10 rows of heads\.classes\.weight.*`where`"):
        chunk_layout(sparsify(nnx.eval_shape(Net)), 4)
    assert chunk_layout(sparsify(nnx.eval_shape(Net), where), 4).n_chunks == 3


def test_the_sharding_of_a_kernel_is_transposed_with_it():
    init = nnx.with_partitioning(NORMAL, (None, "model"), eager_sharding=False)
    for kind in (ChunkLinear, nnx.Linear):
        assert sparsify(kind(4, 6, kernel_init=init, rngs=nnx.Rngs(0))).weight.out_sharding == ("model", None)


def test_adapters_reach_a_users_layers_in_any_container_and_leave_the_model_as_it_is():
    model = sparsify(Net())
    model.more = nnx.data((ChunkLinear(2, 2, rngs=nnx.Rngs(0)),))
    before = named_leaves(nnx.state(model)).keys()
    adapted = LayerSpec(lora=LoRASpec(1)).convert(model)
    layers = "blocks.0", "blocks.1.layers.0", "heads.classes", "more.0"
    added = {f"{layer}.lora_{part}" for layer in layers for part in "ab"}
    assert named_leaves(nnx.state(adapted)).keys() == before | added
    assert named_leaves(nnx.state(model)).keys() == before
    assert adapted.blocks[0] is adapted.first
    chex.assert_trees_all_close(*map(nnx.jit(lambda net: net(X)), (adapted, model)), atol=1e-6)


def tied(rngs):
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs))
    model.layers[1].kernel = model.layers[0].kernel
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (tied, "tied"),
        (lambda rngs: nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs), "methods of its own"),
        (lambda rngs: nnx.Linear(4, 4, dot_general=lambda *a, **k: 0, rngs=rngs), "dot_general"),
        (lambda rngs: nnx.Linear(4, 4, precision="highest", rngs=rngs), "precision"),
        (lambda rngs: nnx.WeightNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs), "rewrites its kernel"),
        (lambda rngs: nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(KEYS), "stack"),
    ],
)
def test_a_layer_that_cannot_be_replaced_is_left_unless_it_is_asked_for(build, reason):
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), build(nnx.Rngs(0)))
    with pytest.raises(ValueError, match=f"{reason}.*`where`"):
        sparsify(model, lambda path: True)
    assert isinstance(model.layers[0], nnx.Linear)
    assert chunk_layout(sparsify(model), 2).names == ("layers.0.weight", "layers.0.bias")
    with pytest.raises(ValueError, match="no other layer can"):
        sparsify(model.layers[1])
