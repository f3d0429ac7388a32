"""A published embedding model, downloaded by the real server, against sentence-transformers."""

import numpy as np
import pytest

from tests.support.dialects import ollama_client
from tests.support.embeddings import MINILM, PROSE, cosines, embed, minilm_vectors
from tests.support.server import serve


@pytest.mark.slow
def test_minilm_gives_the_vectors_of_sentence_transformers():
    with serve(MINILM) as server:
        found = embed(server, MINILM, PROSE, extra_body={"truncate_prompt_tokens": -1})
        np.testing.assert_allclose(ollama_client(server).embed(MINILM, PROSE).embeddings, found, atol=1e-5)
        assert server.openai.models.list().data[0].max_model_len == 256
    print(f"least cosine {(least := cosines(found, minilm_vectors()).min()):.7f}")
    assert least > 0.99999
