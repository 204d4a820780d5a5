"""Pretrained GPT-2 and BERT give the same answers with and without `accelerate`.

The tests download about 1 GB from Hugging Face, so they are skipped unless the environment variable
PRETRAINED=1 is set. pytest's option -rP shows the errors that they measure.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import pretrained
from tests.accelerated import forced, rows
from tests.support import exact

pytestmark = [
    pytest.mark.skipif(os.environ.get("PRETRAINED") != "1", reason="needs PRETRAINED=1"),
    pytest.mark.tensor_cores,
    pytest.mark.usefixtures("highest_precision"),
]

PROMPT = "We hold these truths to be self-evident, that all men are created"
SENTENCES = ["The capital of France is [MASK].", "The earth revolves around the [MASK] every year."]


class Model:
    """A pretrained model with its inputs, and the logits that stock JAX gives in float32."""

    def __init__(self, name, apply, params, texts):
        self.apply, self.params, self.tokenizer = apply, params, pretrained.read_tokenizer(name)
        encoded = [list(self.tokenizer.encode(text).ids) for text in texts]
        length = max(map(len, encoded))
        self.tokens = np.array([ids + [0] * (length - len(ids)) for ids in encoded])
        self.mask = np.array([np.arange(length) < len(ids) for ids in encoded])
        with jax.default_matmul_precision("highest"):
            self.truth = self.logits(apply, "float32")

    def arguments(self, dtype):
        return jax.tree.map(lambda x: jnp.asarray(x, dtype), self.params), self.tokens, self.mask

    def logits(self, fn, dtype):
        """Returns a row for each token that is not padding."""
        logits = jax.jit(fn)(*self.arguments(dtype))
        assert logits.dtype == dtype
        return exact(logits)[self.mask]

    def error(self, logits):
        """Returns the median token's RMS error, less the common shift that softmax ignores.

        The RMS over all logits is too noisy to compare. One token dominates it, so in stock
        bfloat16 it changes by a factor of 2 to 3 when a few parameters are rounded the other way.
        """
        return np.median((logits - self.truth).std(-1))

    def describe(self, logits):
        errors, same = logits - self.truth, logits.argmax(-1) == self.truth.argmax(-1)
        return (
            f"median token's error {self.error(logits):.3g},"
            f" RMS {np.sqrt(np.mean(errors**2)):.3g}, largest {np.abs(errors).max():.3g},"
            f" {same.sum()} of {same.size} top tokens as in stock float32"
        )

    def answers(self, logits):
        """Returns the top token for each [MASK], or else the one that follows the prompt."""
        blank = self.tokenizer.token_to_id("[MASK]")
        places = [-1] if blank is None else self.tokens[self.mask] == blank
        return [self.tokenizer.decode([token]) for token in logits[places].argmax(-1).tolist()]


@pytest.fixture(scope="module")
def gpt2():
    def apply(params, tokens, _):
        return pretrained.gpt2(params, tokens)

    return Model(pretrained.GPT2, apply, pretrained.gpt2_params(), [PROMPT])


@pytest.fixture(scope="module")
def bert():
    return Model(pretrained.BERT, pretrained.bert, pretrained.bert_params(), SENTENCES)


@pytest.fixture(params=["gpt2", "bert"])
def model(request):
    return request.getfixturevalue(request.param)


def test_stock_gpt2_continues_a_famous_sentence(gpt2):
    assert gpt2.tokenizer.decode(gpt2.truth[-4:].argmax(-1).tolist()) == " men are created equal"


def test_stock_bert_fills_the_blanks(bert):
    assert bert.answers(bert.truth) == ["paris", "sun"]


def test_stock_bert_ignores_padding(bert):
    length = bert.mask[0].sum()
    assert length < bert.mask.shape[1]
    alone = jax.jit(bert.apply)(bert.params, bert.tokens[:1, :length], bert.mask[:1, :length])
    np.testing.assert_allclose(alone[0], bert.truth[:length], rtol=0, atol=1e-3)


def test_float32_logits_agree(model):
    ours = model.logits(forced(model.apply), "float32")
    print(f"Accelerated: {model.describe(ours)}.")
    np.testing.assert_allclose(ours, model.truth, rtol=0, atol=1e-3)
    np.testing.assert_array_equal(ours.argmax(-1), model.truth.argmax(-1))


def test_bfloat16_logits_are_as_accurate_as_stock(model):
    ours, stock = (model.logits(fn, "bfloat16") for fn in (forced(model.apply), model.apply))
    print(f"Accelerated: {model.describe(ours)}.\nStock: {model.describe(stock)}.")
    assert model.error(ours) <= 1.5 * model.error(stock)
    assert model.answers(ours) == model.answers(model.truth)
    # Rounding may swap two close candidates, but not a token that leads by far.
    second, first = np.sort(model.truth)[:, -2:].T
    is_clear = first - second > 3
    np.testing.assert_array_equal(ours[is_clear].argmax(-1), model.truth[is_clear].argmax(-1))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_kernels_run_every_product_of_gpt2_and_fuse_its_gelu(gpt2, dtype):
    found = rows(forced(gpt2.apply), *gpt2.arguments(dtype))
    # A layer has four linear maps and attention's two products. The head adds one.
    assert len(found) == 6 * pretrained.LAYERS + 1
    assert all(row.kernel for row in found)
    activated = [row for row in found if {"tanh", "relaxed_tanh"} & set(row.fused)]
    assert [row.product.endswith(",3072]") for row in activated] == [True] * pretrained.LAYERS


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_kernels_run_every_product_of_bert_and_fuse_its_gelu(bert, dtype):
    found = rows(forced(bert.apply), *bert.arguments(dtype))
    # A layer has six linear maps and attention's two products. The head adds two.
    assert len(found) == 8 * pretrained.LAYERS + 2
    assert all(row.kernel for row in found)
    activated = {row.layer for row in found if {"erfc", "relaxed_erfc"} & set(row.fused)}
    # The head's GELU may stay with XLA, which can fuse it into the layer norm that follows.
    assert activated - {"Bert/head"} == {f"Bert/layer_{i}/up" for i in range(pretrained.LAYERS)}
