"""The examples in the manual and in the docstrings run, the links resolve, and the API reference is complete."""

import doctest
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fastmc
from fastmc.adapters import PatchReport
from fastmc.models.bidaf import BiDAFOutput
from fastmc.models.dmn import DMNOutput
from fastmc.recipes.predictor import Predictor

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for index, source in enumerate(examples(page)):
        exec(compile(source, f"{page.name}, example {index + 1}", "exec"), namespace)
    assert any("fastmc" in f"{getattr(x, '__module__', '')}{getattr(x, '__name__', '')}" for x in namespace.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+\.\w+)[^)]*\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


RETURNED_CLASSES = (PatchReport, Predictor, BiDAFOutput, DMNOutput)


def public_objects():
    """Map the module and the name of each public function, class, method and property to the object."""
    modules = fastmc, fastmc.ops, fastmc.nn, fastmc.models
    found = {(module.__name__, name): getattr(module, name) for module in modules for name in module.__all__}
    found |= {(cls.__module__, cls.__name__): cls for cls in RETURNED_CLASSES}
    for (module, name), cls in list(found.items()):
        for attribute in vars(cls) if inspect.isclass(cls) else ():
            member = getattr(cls, attribute)
            is_method = inspect.isfunction(member) or isinstance(member, property)
            if is_method and not attribute.startswith("_") and attribute != "extra_repr":
                found[module, f"{name}.{attribute}"] = member
    return {key: value for key, value in found.items() if not inspect.ismodule(value)}


PUBLIC = public_objects()


@pytest.mark.parametrize("key", PUBLIC, ids=".".join)
def test_public_docstring_names_each_argument_and_has_an_example(key):
    value = PUBLIC[key]
    assert value.__doc__
    if isinstance(value, property) or value.__name__ == "reset_parameters":
        return  # these take no arguments, and a summary says all there is to say
    described = re.findall(r"(?m)^    \**(\w+): ", inspect.cleandoc(value.__doc__))
    assert [name for name in inspect.signature(value).parameters if name not in ("self", *described)] == []
    assert doctest.DocTestParser().get_examples(value.__doc__)


@pytest.mark.parametrize(
    "path", [path for path in sorted(ROOT.glob("fastmc/**/*.py")) if b">>> " in path.read_bytes()], ids=lambda x: x.stem
)
def test_docstring_examples_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    # With no globals, an example has to import whatever it uses.
    result = doctest.testmod(importlib.import_module(name), globs={}, verbose=False)
    assert result.attempted
    assert not result.failed


def test_api_reference_lists_exactly_the_public_names(tmp_path):
    pytest.importorskip("pdoc")
    subprocess.run([sys.executable, ROOT / "scripts" / "docs", tmp_path], check=True)
    listed = {
        (".".join(page.relative_to(tmp_path).with_suffix("").parts), name)
        for page in tmp_path.rglob("*.html")
        for name in re.findall(r'class="headerlink" href="#([\w.]+)"', page.read_text(encoding="utf-8"))
        if not name.endswith(".__init__")
    }
    assert listed == set(PUBLIC)
