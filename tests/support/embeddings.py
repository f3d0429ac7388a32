import numpy as np

from batching.registry.hub import download
from tests.support.files import MODELS

FIXTURES = MODELS / "embeddings"
TEXTS = [
    "Count to twelve.",
    "One, TWO, three: Café  au lait! 中文 unknowable",
    "a",
    "seven eight nine ten " * 2 + "end",
]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROSE = [
    *TEXTS,
    "",
    " \tDon't  split\r\nme 👋 [SEP] naïve",
    "def f(x):\n    return x**2",
    "The ship left at dawn. " * 60,
]


def minilm_vectors():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(download(MINILM)), device="cpu").encode(PROSE)


def embed(server, model, inputs, **fields):
    answer = server.openai.embeddings.create(model=model, input=inputs, **fields)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return np.array([each.embedding for each in answer.data])


def cosines(first, second):
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
