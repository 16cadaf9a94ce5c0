"""The fast paths against the plain ones, and the sampler."""

import json
import random
import shutil
from collections import Counter

import pytest
import torch
from PIL import Image

from rlref.algorithms import get_adv_estimator_fn
from rlref.config import HFModelConfig
from rlref.config.schema import SamplingConfig
from rlref.errors import UsageError
from rlref.training.batch import Sample
from rlref.training.layout import lay_out
from rlref.training.model import Scorer
from rlref.training.sampler import FewRows, Request, _choose, sample

SAMPLES = [Sample(list(range(start, 90)), list(range(100, 100 + n)), [1] * n) for start in (50, 60) for n in (1, 5, 3)]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_shared_prompt_gives_the_plain_paths_gradients(checkpoint, checkpointing):
    scorer = Scorer(HFModelConfig(path=checkpoint("llama"), enable_gradient_checkpointing=checkpointing)).train()
    gradients = []
    assert len(lay_out(scorer.model, SAMPLES, scorer.share_prompts).inputs["input_ids"]) == 2
    for scorer.share_prompts in (True, False):
        output = scorer(SAMPLES, 0.7, True)
        loss = (output["log_probs"] * torch.arange(18)).sum() + output["entropy"].sum()
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(scorer.parameters()))]))
    assert (gradients[0] - gradients[1]).norm() < 1e-5 * gradients[1].norm()


def test_the_stop_tokens_embedding_learns_where_it_also_pads(checkpoint, tmp_path):
    settings = shutil.copytree(checkpoint("llama"), tmp_path / "model") / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"pad_token": None}))
    config = HFModelConfig(path=str(settings.parent))
    scorer, stop = Scorer(config).train(), config.tokenizer.eos_token_id
    scorer([Sample([50, stop, 51], [100], [1])], 1.0, False)["log_probs"].sum().backward()
    assert scorer.model.get_input_embeddings().weight.grad[stop].any()


def test_a_model_with_linear_attention_takes_the_plain_path(checkpoint):
    assert not Scorer(HFModelConfig(path=checkpoint("qwen3_5"))).share_prompts


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "qwen3_5_moe"])
def test_a_sample_has_the_log_probabilities_that_training_gives_it(checkpoint, name):
    config = HFModelConfig(path=checkpoint(name))
    scorer, prompts = Scorer(config).eval(), [([60, 61], {}), (list(range(60, 80)), {})]
    if config.processor:
        features = dict(config.processor.image_processor([Image.new("RGB", (16, 24), "red")], return_tensors="pt"))
        prompts.append(([60, 294, *[296] * 6, 295], features))
    requests = [Request(ids, features, limit, random.Random(limit)) for ids, features in prompts for limit in (2, 9)]
    completions = sample(scorer.model, requests, SamplingConfig(temperature=0.8), ())
    for request, (ids, log_probs) in zip(requests, completions, strict=True):
        scored = scorer([Sample(request.ids, ids, [1] * request.limit, request.features)], 0.8, False)["log_probs"]
        assert log_probs == pytest.approx(scored.tolist(), abs=2e-4)
    alone = Request(*prompts[-1], 9, random.Random(9))
    assert sample(scorer.model, [alone], SamplingConfig(temperature=0.8), ())[0][0] == completions[-1][0]


@pytest.mark.parametrize(
    ("options", "right"),
    [
        ({}, [100, 500, 0, 400]),
        ({"top_k": 2}, [0, 556, 0, 444]),
        ({"top_p": 0.45}, [0, 1000, 0, 0]),
        ({"temperature": 0.0}, [0, 1000, 0, 0]),
    ],
)
def test_tokens_are_drawn_from_the_truncated_distribution(options, right):
    logits = torch.tensor([0.1, 0.5, 0.0, 0.4]).log().expand(1000, 4)
    draws = (torch.arange(1000) + 0.5) / 1000
    counts = Counter(_choose(logits, draws, SamplingConfig(**options))[0].tolist())
    assert [counts[token] for token in range(4)] == right


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [1, 8, 48, 49])
def test_the_order_of_a_product_does_not_change_a_decoding_step(rows, bias):
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(200, 400, bias=bias), torch.randn(rows, 1, 200)
    with FewRows():
        output = layer(hidden)
    torch.testing.assert_close(output, layer(hidden))
    assert output.is_contiguous()


def test_a_reward_that_is_not_finite_is_named_by_its_row_and_any_hashable_is_a_group_id():
    rloo, mask = get_adv_estimator_fn("rloo"), torch.ones(3, 1)
    assert rloo(torch.tensor([[1.0], [5.0], [0.0]]), mask, [("a", 1), None, ("a", 1)])[0].tolist() == [[1], [5], [-1]]
    with pytest.raises(UsageError, match="row 2"):
        rloo(torch.tensor([[1.0], [5.0], [torch.inf]]), mask, [0, 0, 0])


def test_advantages_have_no_gradient_though_the_values_do():
    values, mask = torch.ones(2, 3, requires_grad=True), torch.ones(2, 3)
    assert not any(result.requires_grad for result in get_adv_estimator_fn("gae")(mask, values, mask, 0.9, 0.9))
