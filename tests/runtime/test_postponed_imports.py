import builtins
import pickle
import sys

import pytest

from tpufit.runtime.postponed_imports import postponing


@pytest.fixture
def names_after(tmp_path, monkeypatch):
    (tmp_path / "heavy").mkdir()
    (tmp_path / "heavy/__init__.py").write_text("VALUE = 3\n")
    (tmp_path / "heavy/part.py").write_text("VALUE = 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    stock = builtins.__import__

    def run(statement, module="framework.inner"):
        names = {"__name__": module}
        with postponing(["heavy", "heavy.part", "absent", "pickle"], importer="framework"):
            exec(statement, names)
        return names

    yield run
    assert builtins.__import__ is stock
    for name in ("heavy", "heavy.part"):
        sys.modules.pop(name, None)


def test_a_postponed_module_loads_at_its_first_use(names_after):
    names = names_after("import heavy; from heavy import part")
    assert "heavy" not in sys.modules
    assert (names["heavy"].VALUE, names["part"].VALUE) == (3, 7)
    assert "VALUE" in dir(names["part"])
    assert pickle.loads(pickle.dumps(names["part"])) is sys.modules["heavy.part"]


def test_other_imports_are_as_ever(names_after):
    assert names_after("import heavy", module="bystander")["heavy"] is sys.modules["heavy"]
    assert names_after("from heavy.part import VALUE")["VALUE"] == 7
    assert names_after("import pickle")["pickle"] is pickle
    with pytest.raises(ImportError):
        names_after("import absent")
