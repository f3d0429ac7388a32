"""The request that a conversation makes of the engine."""

from tokenizers import Tokenizer

from batching.api.openai.chat import ChatCompletionRequest
from batching.api.openai.completions import CompletionRequest
from batching.settings import ServerSettings
from batching.text.reply_generator import ReplyGenerator
from batching.types.request import Delta
from tests.support.direct import describe
from tests.support.files import TINY

TOKENIZER = Tokenizer.from_file(str(TINY / "tokenizer.json"))


class NotingEngine:
    def __init__(self, model):
        self.model = model

    async def describe(self, name):
        return self.model

    async def generate(self, request):
        self.request = request
        yield Delta((), (), 0, "length")


async def request_for(folder, body, **settings):
    engine = NotingEngine(describe(folder, **settings))
    asked = (ChatCompletionRequest if "messages" in body else CompletionRequest)(**body).translate()
    [_ async for _ in ReplyGenerator(engine, ServerSettings(timeout=600)).reply(asked)]
    return engine.request
