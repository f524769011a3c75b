"""What is public is recorded, is documented, and starts fast."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import onepass_jax as op
from tests import surface

OBJECTS = dict(surface.public_objects())


def test_the_record_is_todays_public_surface():
    recorded = surface.RECORD.read_text("utf-8").splitlines()
    assert surface.current() == recorded, "If the change is meant, run: python -m tests.surface"


def test_each_public_name_has_an_example():
    assert [path for path, item in OBJECTS.items() if ">>>" not in inspect.getdoc(item)] == []


def test_no_example_needs_pytest():
    assert [path for path, item in OBJECTS.items() if "getfixture" in inspect.getdoc(item)] == []


def test_each_source_in_a_docstring_is_among_the_references():
    page = (Path(__file__).parents[1] / "docs" / "references.md").read_text("utf-8")
    links = re.findall(r"\]\(http\S+\)", " ".join(map(inspect.getdoc, OBJECTS.values())))
    assert links
    assert [link for link in links if link not in page] == []


def test_each_public_name_is_on_the_api_page():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
    assert [path for path in OBJECTS if f"`{path.rpartition('.')[2]}`" not in page] == []


@pytest.mark.parametrize(
    ("code", "unloaded"),
    [
        ("import onepass_jax.cli.app", ["jax", "numba", "numpy"]),
        ("import onepass_jax as op; op.fit, op.crf.fit, op.data.read", ["jax", "matplotlib"]),
    ],
)
def test_heavy_libraries_load_only_when_needed(code, unloaded):
    probe = f"{code}; import sys; print(*[name for name in {unloaded} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).split() == []


def test_each_namespace_can_be_imported_by_its_name():
    namespaces = [name for name in op.__all__ if inspect.ismodule(getattr(op, name))]
    assert "gains" in namespaces
    for name in namespaces:
        assert importlib.import_module(f"onepass_jax.{name}") is getattr(op, name)
