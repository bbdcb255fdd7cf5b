"""What sentence-transformers gives, as a line of JSON. It also makes models with random weights."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
SMALL |= {"num_hidden_layers": 2, "vocab_size": 30522, "initializer_range": 0.2}


def make(tokenizer, target):
    def saved(name, kind, config):
        kind.from_config(config).save_pretrained(folder := Path(target, name))
        transformers.AutoTokenizer.from_pretrained(tokenizer, model_max_length=512).save_pretrained(
            folder
        )
        return str(folder)

    def embedder(name, config, pooling, *more, **settings):
        body = modules.Transformer(saved(f"{name}-body", transformers.AutoModel, config))
        parts = [body, modules.Pooling(32, **pooling), *more]
        SentenceTransformer(modules=parts, **settings).save(str(Path(target, name)))

    torch.manual_seed(0)
    roberta = {"max_position_embeddings": 514, "type_vocab_size": 1, **SMALL}
    embedder(
        "xlm-roberta",
        transformers.XLMRobertaConfig(**roberta),
        {"pooling_mode": "mean", "include_prompt": False},
        modules.Dense(32, 16),
        prompts={"query": "Find this: ", "document": "A passage: "},
        default_prompt_name="document",
    )
    embedder(
        "mpnet",
        transformers.MPNetConfig(max_position_embeddings=514, **SMALL),
        {"pooling_mode": "cls"},
    )
    electra = transformers.ElectraConfig(embedding_size=16, **SMALL)
    embedder("electra", electra, {"pooling_mode": "max"})
    ranker = transformers.XLMRobertaConfig(num_labels=1, **roberta)
    saved("reranker", transformers.AutoModelForSequenceClassification, ranker)


def answer(job):
    if "query" in job:
        pairs = [(job["query"], document) for document in job["texts"]]
        return CrossEncoder(job["model"]).predict(pairs, activation_fn=torch.nn.Sigmoid()).tolist()
    model = SentenceTransformer(job["model"])
    if not job.get("timed"):
        return model.encode(job["texts"], prompt_name=job.get("prompt_name")).tolist()
    model.encode(job["texts"][:64])
    began = time.perf_counter()
    vectors = model.encode(job["texts"])
    return time.perf_counter() - began, vectors.tolist()


found = make(*sys.argv[2:]) if sys.argv[1] == "make" else list(map(answer, json.load(sys.stdin)))
print(json.dumps(found))
