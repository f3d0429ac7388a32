import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

from batching.cli.flags import flag_of, shown_default
from batching.settings import Loading, ModelSettings, Sampling, ServerSettings
from tests.support.files import ROOT


def test_imports_go_one_way():
    done = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("batching", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100  # a cycle raises, and is named


def test_no_test_imports_another():
    imports_a_test = re.compile(r"^\s*(from|import) tests\b.*\b(test_\w+|conftest)\b", re.MULTILINE)
    assert [path for path in (ROOT / "tests").rglob("*.py") if imports_a_test.search(path.read_text())] == []


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+(?:\.py|\.c|/))`", (ROOT / "docs" / "architecture.md").read_text())
    found = [path for top in (ROOT / "batching", ROOT / "tests") for path in (top, *top.rglob("*"))]
    paths = [path.as_posix() + "/" * path.is_dir() for path in found]
    assert named
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []


def settings_rows(declared):
    return [
        f"| `{flag_of(name)}` | {shown_default(field) or ''} | {field.description} |"
        for name, field in declared.model_fields.items()
    ]


def test_the_docs_have_each_settings_row():
    documented = "".join((ROOT / "docs" / page).read_text() for page in ("settings.md", "limits.md"))
    missing = [
        row
        for each in (ServerSettings, Loading, Sampling, ModelSettings)
        for row in settings_rows(each)
        if row not in documented
    ]
    assert not missing, "docs/settings.md needs these rows:\n" + "\n".join(dict.fromkeys(missing))
