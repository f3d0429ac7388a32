"""Known tokens of the tiny model, and the errors of OpenAI's routes."""

from tokenizers import Tokenizer

from tests.support.files import TINY


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


TOKENIZER = Tokenizer.from_file(str(TINY / "tokenizer.json"))
[THE] = TOKENIZER.encode(" the").ids
FORCED = {"logit_bias": {str(THE): 100}}
END = 2
