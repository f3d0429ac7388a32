"""Register a model under a name; list, show, update and remove entries; take over those of other programs."""

import argparse
import logging
import re
import sys
import time
from pathlib import Path
from typing import Any

from batching.api.key_file import NAME_PATTERN
from batching.checkpoint.source import open_source
from batching.cli.flags import add_flags, fail, flag_of, new_parser, read_flags, read_model_flags
from batching.cli.registrar import Registrar
from batching.errors import BatchingError, ModelError, UnknownModel
from batching.registry.adapters import locate_adapter
from batching.registry.importers.exllamav2_openai_server import read_models_json
from batching.registry.importers.ollama.manifests import REGISTRY, from_registry
from batching.registry.importers.ollama.modelfile import read_modelfile
from batching.registry.importers.ollama.values import Imported
from batching.registry.importers.scan import scan
from batching.registry.ownership import ADMINS, EVERYONE, job_folder
from batching.registry.paths import expand
from batching.registry.store import Entry, canonical, checked_name, entry_names, read_registry
from batching.settings import ModelSettings, ServerSettings

log = logging.getLogger(__name__)

_ENTRY_FLAGS = (
    "model_dir",
    "parent",
    "revision",
    "alias",
    "unset",
    "modelfile",
    "ask_ollama",
    "ollama_registry",
    "owner",
    "private",
    "share",
    "rebase",
    *ModelSettings.model_fields,
)


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    given = parser.parse_args(argv)
    stray = [each for each in _ENTRY_FLAGS if getattr(given, each)]
    if stray and not (given.name or given.update):
        parser.error(f"{flag_of(stray[0])} needs a name to register, or --update NAME")
    machine = read_flags(parser, given, ServerSettings)
    registrar = Registrar(given.registry, machine.device, machine.memory_limit, machine.gpu_split)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logging.basicConfig(format="warning: %(message)s")
    try:
        read_registry(given.registry)  # a broken one is reported before any work
        if given.list:
            registrar.list()
        elif given.show:
            registrar.show(given.show)
        elif given.remove:
            registrar.remove(given.remove)
        elif given.scan or given.models_json:
            registrar.add_new(scan() if given.scan else read_models_json(given.models_json))
        else:
            _save(registrar, parser, given)
    except (BatchingError, OSError) as error:
        fail(error)
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command takes it up again.")


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(__doc__)
    action = parser.add_argument_group("what to do").add_mutually_exclusive_group(required=True).add_argument
    action("name", nargs="?", type=_name, metavar="name[:tag]", help="Register, or replace, the model of this name.")
    action("--update", type=canonical, metavar="NAME", help="Change what the other flags give, and keep the rest.")
    action("--remove", type=canonical, metavar="NAME", help="Remove an alias, or an entry and its download.")
    action("--show", type=canonical, metavar="NAME", help="Print an entry, and what fits.")
    action("--list", action="store_true", help="Print every name.")
    action("--scan", action="store_true", help="Register what Ollama, LM Studio and Hugging Face's cache hold.")
    action("--import", dest="models_json", type=expand, metavar="FILE", help="exllamav2-openai-server's models.json.")
    flag = parser.add_argument_group("the entry").add_argument
    flag("--model-dir", metavar="SOURCE", help="A folder, a GGUF file, owner/repo[:TAG][@REVISION] or s3://prefix.")
    flag("--parent", type=canonical, metavar="NAME", help="Register the adapter that --lora names, on this model.")
    flag("--revision", help="A branch, tag or commit on Hugging Face.")
    flag("--alias", action="append", type=_name, default=[], help="Another name for it; repeat the flag for several.")
    flag("--unset", action="append", type=_setting, default=[], metavar="SETTING", help="A setting to drop, or ollama.")
    flag("--modelfile", type=expand, metavar="FILE", help="Import from an Ollama Modelfile.")
    flag("--rebase", action="store_true", help="Let an adapter that was trained on other weights run on this base.")
    owner = parser.add_argument_group("who may use it, besides admins").add_mutually_exclusive_group().add_argument
    owner("--share", action="store_true", help="Every tenant.")
    owner("--owner", type=_tenant, metavar="TENANT", help="Only this tenant.")
    owner("--private", action="store_true", help="Nobody.")
    about = "It is sent the name of a new model whose files have no chat template."
    ollama = parser.add_argument_group("Ollama's registry", about).add_argument
    ollama("--ask-ollama", action="store_true", help="Ask it for this model too.")
    ollama("--ollama-registry", metavar="URL", help=f"Ask this one for it, in place of {REGISTRY}.")
    ollama("--no-ollama", action="store_true", help="Never ask it.")
    add_flags(parser, ServerSettings, "the machine to tell what fits on", only=("device", "memory_limit", "gpu_split"))
    add_flags(parser, ModelSettings, "settings of this model")
    return parser


def _save(registrar: Registrar, parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    is_update = bool(given.update or (given.alias and not (given.model_dir or given.modelfile or given.parent)))
    name = registrar.entry_name(given.update or given.name) if is_update else given.name
    imported, adapter = Imported(), _adapter_fields(registrar, parser, given, name if is_update else None)
    settings, source = read_model_flags(parser, given), given.model_dir
    inherits_from = None
    if given.modelfile:
        origin, imported = read_modelfile(given.modelfile)
        base = given.modelfile.parent / expand(origin)
        if base.exists() or re.search(r"^[./~]|\\|\.gguf$", origin):
            source = source or (None if is_update else str(base))
        else:
            inherits_from = origin
    if not (source or is_update or adapter):
        parser.error("--model-dir is required, or --parent, or a Modelfile whose FROM is a file. See also --update")
    if given.revision:
        if not source or "@" in source or source.startswith("s3://") or expand(source).exists():
            parser.error("--revision goes with a Hugging Face id that has no @REVISION")
        source += f"@{given.revision}"

    fields: dict[str, Any] = registrar.obtain(source, settings) if source else dict(adapter)
    entries = read_registry(registrar.registry)
    stored = entries.get(name)
    is_adapter = bool(adapter or settings.lora or (is_update and stored and stored.settings.lora))
    if is_adapter and given.ask_ollama:
        parser.error("Ollama's registry is never asked for an adapter. Drop --ask-ollama")
    registered_origin = entry_names(entries).get(canonical(inherits_from or ""), name)
    if registered_origin != name:  # its name may be private
        imported = imported.over(entries[registered_origin].ollama)
    elif not (is_adapter or given.no_ollama):
        is_private = {_owner(given), stored.owner if stored else None} - {None, EVERYONE}
        new_files = None if is_update or is_private else fields["model_dir"]
        imported = imported.over(_from_ollama(given, name, inherits_from, new_files))
    fields |= {"ollama": imported} if imported != Imported() else {}
    fields |= {} if is_update else {"created": int(time.time())}

    def change(before: Entry | None) -> Entry:
        if is_update and not before:
            raise UnknownModel(f"{name} was removed meanwhile.")
        kept = before.model_dump(exclude_unset=True, exclude={"owner"}) if before and is_update else {}
        kept["settings"] = {key: value for key, value in kept.get("settings", {}).items() if key not in given.unset}
        kept["settings"] |= settings.model_dump(exclude_unset=True)
        kept["aliases"] = tuple(dict.fromkeys([*(before.aliases if before else ()), *given.alias])) or None
        return Entry.model_validate(kept | ({"ollama": None} if "ollama" in given.unset else {}) | fields)

    registrar.save(name, change, _owner(given), given.rebase)


def _owner(given: argparse.Namespace) -> str | None:
    """None if the command does not say."""
    owner: str | None = given.owner
    return EVERYONE if given.share else ADMINS if given.private else owner


def _lacks_template(path: Path) -> bool:
    """Of a chat model that Ollama might know, which one that was fine-tuned here is not."""
    source = open_source(path)
    return not (source.config.get("embedder") or "default" in source.chat_templates or job_folder(path))


def _from_ollama(given: argparse.Namespace, name: str, inherits_from: str | None, new_files: Path | None) -> Imported:
    """Asking sends a name to a stranger, whose system prompt may come back. So it takes a reason."""
    if inherits_from:
        return _ask_ollama(given, inherits_from, "as FROM names it", is_required=True)
    if given.ask_ollama or (given.ollama_registry and not given.modelfile):
        return _ask_ollama(given, name, "as the command says", is_required=given.ask_ollama)
    if new_files and not (given.modelfile or given.template) and _lacks_template(new_files):
        return _ask_ollama(given, name, "as its files have no chat template", is_required=False)
    return Imported()


def _ask_ollama(given: argparse.Namespace, name: str, reason: str, is_required: bool) -> Imported:
    url = given.ollama_registry or REGISTRY
    print(f"Asking {url} for {name}, {reason}. --no-ollama asks nobody.", flush=True)
    try:
        return from_registry(url, name)
    except ModelError as error:
        if is_required:
            raise
        log.warning("%s", error)
        return Imported()


def _adapter_fields(
    registrar: Registrar, parser: argparse.ArgumentParser, given: argparse.Namespace, updated: str | None
) -> dict[str, Any]:
    """For an entry with a parent, the adapter is the entry's own folder and not a setting."""
    before = read_registry(registrar.registry).get(updated or "")
    if not (parent := given.parent or (before and before.parent)):
        return {}
    if given.model_dir or not (given.lora or (before and before.parent)):
        parser.error("a model with a --parent takes --lora, and no --model-dir")
    folder, given.lora = given.lora and locate_adapter(given.lora), None
    return {"parent": registrar.entry_name(parent)} | ({"model_dir": folder} if folder else {})


def _name(text: str) -> str:
    try:
        return checked_name(text)
    except BatchingError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _tenant(text: str) -> str:
    if not re.fullmatch(NAME_PATTERN, text):
        raise argparse.ArgumentTypeError(f"{text!r} is no tenant's name. See also --private and --share")
    return text


def _setting(text: str) -> str:
    if (name := text.replace("-", "_")) not in (*ModelSettings.model_fields, "ollama"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a setting, such as top-k, nor ollama")
    return name
