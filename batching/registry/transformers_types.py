"""Which model types the installed transformers has. Importing it would take seconds, and bring torch."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

ENCODERS = ("MODEL_MAPPING_NAMES",)
LANGUAGE_MODELS = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"


@cache
def listed_model_types(tables: tuple[str, ...]) -> frozenset[str] | None:
    """The keys of these tables in its `modeling_auto.py`. None if a version keeps them elsewhere."""
    package = find_spec("transformers")
    try:
        source = (
            Path(str(package and package.origin)).with_name("models").joinpath("auto/modeling_auto.py").read_bytes()
        )
    except OSError:
        return None
    model_types: set[str] = set()
    for name in tables:
        table = re.search(rf"^{name} = OrderedDict\($(.*?)^\)", source.decode(), re.MULTILINE | re.DOTALL)
        if table is None:
            return None
        model_types.update(re.findall(r'^\s*\(\s*"([^"]+)",', table[1], re.MULTILINE))
    return frozenset(model_types)
