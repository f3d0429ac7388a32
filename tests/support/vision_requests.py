"""Questions about pictures, asked through a server."""

from tests.support.vision import picture

FIRST, SECOND, QUESTION = picture(0), picture(1), "What does it show? Say all that you see, from left to right."
IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def scored(server, *messages, **fields):
    """The answer, and the top logprobs along it."""
    fields = {"max_tokens": 4, "logit_bias": {"384": -100}, "logprobs": True, "top_logprobs": 5} | fields
    answer = server.chat(list(messages), extra_body=IDS, **fields)
    tops = [place.top_logprobs for place in answer.choices[0].logprobs.content]
    return answer, [{int(each.token.removeprefix("token_id:")): each.logprob for each in top} for top in tops]
