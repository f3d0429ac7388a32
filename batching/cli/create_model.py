"""Register a model under a name, or replace the entry of that name."""

import re
import time
from pathlib import Path

from batching.cli.flags import add_flags, fail, new_parser, read_model_flags
from batching.errors import BatchingError
from batching.registry.describe import describe_model
from batching.registry.paths import expand, resolve
from batching.registry.source import open_source
from batching.registry.store import Entry, canonical, register
from batching.registry.support import check_support
from batching.settings import ModelSettings
from batching.text.tokenizer import Tokenizer


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("name", metavar="name[:tag]", help="What requests call the model; the tag `latest` is implied.")
    parser.add_argument(
        "--model-dir", type=Path, required=True, metavar="PATH", help="A model's folder, or a GGUF file."
    )
    parser.add_argument("--no-ollama", action="store_true", help="Import nothing from Ollama, as is always the case.")
    add_flags(parser, ModelSettings, "settings of this model")
    arguments = parser.parse_args()
    if not re.fullmatch(r"[^\s:]+(:[^\s:]+)?", arguments.name):
        parser.error(f"{arguments.name!r} is not name[:tag], without spaces")

    name, path = canonical(arguments.name), resolve(expand(arguments.model_dir))
    try:
        entry = Entry(model_dir=path, created=int(time.time()), settings=read_model_flags(parser, arguments))
        # Each of these raises for a model that could not be served.
        describe_model(name, path, entry.created, entry.settings)
        source = open_source(path)
        native = check_support(source, entry.settings)
        Tokenizer(source)
        register(arguments.registry, name, entry)
    except BatchingError as error:
        fail(error)
    print(f"Registered {name} in {arguments.registry}")
    if not native:
        print(f"{source.config.get('model_type')} is not a native family. It will run, slowly, if transformers has it.")
