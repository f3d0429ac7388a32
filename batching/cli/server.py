"""Serve language models through OpenAI's API."""

import gc
import json
import logging
import os
import shlex
import signal
import sys

from batching.cli import gpu_report
from batching.cli.flags import add_flags, fail, flag_of, new_parser, read_flags, read_model_flags
from batching.errors import BatchingError
from batching.registry.catalog import Catalog
from batching.settings import SINGLE_MODEL_SETTINGS, ModelSettings, ServerSettings
from batching.types.model import ModelInfo


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--check", action="store_true", help="Check the driver, torch and the kernels, and exit.")
    gpu_report.add_flags(parser)
    add_flags(parser, ServerSettings, "server")
    add_flags(parser, ModelSettings, "settings of every model, over those in the registry")
    arguments = parser.parse_args()
    settings = read_flags(parser, arguments, ServerSettings)
    _start_logging(settings.verbose)
    try:
        flags = read_model_flags(parser, arguments)
        single_model_flags = SINGLE_MODEL_SETTINGS & flags.model_fields_set
        if single_model_flags and settings.model is None:
            flag = flag_of(min(single_model_flags))
            parser.error(f"{flag} applies to --model alone; for other models, give it to create_model.py")
        if gpu_report.is_asked_for(parser, arguments):
            sys.exit(gpu_report.run(parser, arguments, settings, flags))
        if arguments.check:
            from batching.runtime.install_check import check

            sys.exit(0 if check(settings.device) else 1)
        _serve(Catalog(arguments.registry, flags, settings.model), settings)
    except BatchingError as error:
        fail(error)


def _serve(catalog: Catalog, settings: ServerSettings) -> None:
    # At the default, imports would take longer, and each step's records would live through a collection and grow old.
    gc.set_threshold(20_000)
    from batching.server.service import open_service  # late, so that --help and a mistyped name do not wait for it

    async def announce() -> None:
        print(f"Ready at {service.url}", flush=True)
        engine = service.engine
        models = [await engine.describe(None)] if engine.first_model else await engine.models()
        key_header = ' -H "Authorization: Bearer $KEY"' if service.needs_key else ""
        print(_example_request(service.url, models) + key_header, flush=True)

    # While the service runs, uvicorn holds this back.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    service = open_service(catalog, settings, owns_process=True)
    # The device thread makes many short calls, and at the default would wait 5 ms for the GIL after each.
    sys.setswitchinterval(1e-4)
    # uvicorn raises the signal again once it has shut down. Then end at once, without waiting for a download.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    service.run(announce)


def _example_request(url: str, models: list[ModelInfo]) -> str:
    if not models:
        return f"No model is registered yet: see create_model.py.\n  curl {url}/v1/models"
    model = models[0]
    if model.pooling:
        route = "embeddings"
        body = json.dumps({"model": model.name, "input": "Hello!"})
    else:
        route = "chat/completions"
        body = json.dumps({"model": model.name, "messages": [{"role": "user", "content": "Hello!"}]})
    return f"  curl {url}/v1/{route} -H 'Content-Type: application/json' -d {shlex.quote(body)}"


def _start_logging(verbose: bool) -> None:
    if sys.stderr.isatty():
        from rich.logging import RichHandler  # prints above the progress bars

        logging.basicConfig(format="%(message)s", datefmt="%X", handlers=[RichHandler(show_path=False)])
    else:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("batching").setLevel(logging.DEBUG if verbose else logging.INFO)
    if verbose:
        logging.getLogger("uvicorn.access").setLevel(logging.DEBUG)
