"""The sampler, on made-up logits."""

import asyncio
from collections import Counter

import numpy as np
import pytest

from infermux.sdk import EngineFailed, Job, Sampler, Sampling


def draws(logits, count, prompt=(0,), **settings):
    async def sample():
        job = Job(tokens=list(prompt), max_tokens=count, sampling=Sampling(seed=1, **settings))
        sampler = Sampler(job)
        return [sampler.sample(np.asarray(logits, np.float32)).id for _ in range(count)]

    return asyncio.run(sample())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"min_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_sampling_distribution(settings, expected):
    counts = Counter(draws(np.log([0.1, 0.4, 0.2, 0.3]), 4000, **settings))
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(expected, abs=0.025)


def test_penalties():
    assert draws([3, 1.5, 0], 5, temperature=0, frequency_penalty=1) == [0, 0, 1, 0, 1]
    assert draws([3, 1.5, 0], 3, temperature=0, presence_penalty=2) == [0, 1, 0]
    assert draws([3, 2, 0], 2, temperature=0, repetition_penalty=2) == [1, 0]


def plain_distribution(logits, temperature=1.0, top_k=0, min_p=0.0, top_p=1.0):
    """By the book: sorted, and in double precision."""
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[order].astype(float) - logits.max()) / temperature)
    weights[weights < min_p] = 0
    weights[weights.cumsum() - weights >= top_p * weights.sum()] = 0
    shares = np.zeros(len(logits))
    shares[order] = weights / weights.sum()
    return shares


@pytest.mark.parametrize("shape", ["peaked", "flat", "tied", "masked"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_p": 0.95},
        {"temperature": 1.5, "top_p": 0.3},
        {"top_k": 3},
        {"top_k": 40, "min_p": 0.05, "top_p": 0.9},
    ],
    ids=str,
)
def test_draws_match_a_plain_reference_on_a_vocabulary_of_several_blocks(shape, settings):
    logits = np.random.default_rng(0).normal(0, 1 if shape == "flat" else 3, 1700).astype("f4")
    if shape == "tied":
        logits = logits.round()
    if shape == "masked":
        logits[:600] = logits[602:] = -np.inf
    expected, count = plain_distribution(logits, **settings), 2000
    seen = np.bincount(draws(logits, count, **settings), minlength=len(logits)) / count
    assert not seen[expected == 0].any()
    # The Kolmogorov-Smirnov bound for one chance in a million, by rank and by id.
    for order in (np.argsort(-expected, kind="stable"), slice(None)):
        assert abs((seen - expected)[order].cumsum()).max() < 2.7 / count**0.5


@pytest.mark.parametrize("top_p", [0, 1e-9])
def test_the_smallest_nucleus_is_the_first_of_the_likeliest(top_p):
    assert set(draws([0, 5, 1, 5] * 300, 50, top_p=top_p)) == {1}


def test_logprobs_are_the_models_own_and_the_logits_are_left_alone():
    logits = np.random.default_rng(0).normal(0, 3, 5000).astype("f4")
    before = logits.copy()

    async def sample():
        settings = Sampling(temperature=0.5, top_p=0.9, repetition_penalty=2)
        job = Job(tokens=[1], max_tokens=1, sampling=settings, logprobs=5, logit_bias={7: 100})
        return Sampler(job).sample(logits)

    token, expected = asyncio.run(sample()), np.log(plain_distribution(logits))
    assert (token.id, token.logprob) == (7, pytest.approx(expected[7], abs=1e-4))
    assert dict(token.top) == pytest.approx(
        {t: expected[t] for t in np.argsort(-logits)[:5]}, abs=1e-4
    )
    assert [t for t, _ in token.top] == list(np.argsort(-logits)[:5])
    assert (logits == before).all()


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 2}, {"top_p": 0.5}, {"temperature": 0}], ids=str
)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_logits_that_are_no_numbers_are_an_error(value, settings):
    with pytest.raises(EngineFailed, match="not a number"):
        draws([value] * 600, 1, **settings)
