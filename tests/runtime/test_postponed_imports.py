import importlib
import pickle
import sys

import pytest

from tpufit.runtime.postponed_imports import postponing


@pytest.fixture
def packages(tmp_path, monkeypatch):
    (tmp_path / "heavy").mkdir()
    (tmp_path / "heavy/__init__.py").write_text("")
    (tmp_path / "heavy/part.py").write_text("VALUE = 7\n")
    (tmp_path / "whole_user.py").write_text("from heavy import part\n")
    (tmp_path / "name_user.py").write_text("from heavy.part import VALUE\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("heavy", "heavy.part", "whole_user", "name_user"):
        sys.modules.pop(name, None)


def test_a_postponed_module_loads_at_its_first_use(packages):
    with postponing("heavy.part"):
        part = importlib.import_module("whole_user").part
    assert "heavy.part" not in sys.modules
    assert part.VALUE == 7 and "VALUE" in dir(part)
    assert pickle.loads(pickle.dumps(part)) is sys.modules["heavy.part"] is not part


def test_a_use_inside_the_block_gets_the_real_module_and_leaves_it(packages):
    with postponing("heavy.part"):
        assert importlib.import_module("name_user").VALUE == 7
    assert sys.modules["heavy.part"].__file__.endswith("part.py")


def test_a_missing_package_still_fails_to_import_and_a_loaded_one_stays():
    with postponing("not_installed_anywhere", "pickle"):
        assert sys.modules["pickle"] is pickle
        with pytest.raises(ImportError):
            importlib.import_module("not_installed_anywhere")
