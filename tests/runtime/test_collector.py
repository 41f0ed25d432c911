import gc

import pytest

from tpufit.runtime import collector


def test_the_collector_is_left_as_it_was_even_by_an_error(monkeypatch):
    frozen = []
    monkeypatch.setattr(collector, "_has_frozen", False)
    monkeypatch.setattr(gc, "freeze", lambda: frozen.append(True))
    before = gc.get_threshold()
    for _ in range(2):
        with pytest.raises(KeyError), collector.importing_for_good(), collector.collecting_seldom():
            raise KeyError
        assert gc.isenabled() and gc.get_threshold() == before
    # A second freeze would keep the models of the first command for ever.
    assert frozen == [True]


def test_a_pace_that_a_script_chooses_stays():
    before = gc.get_threshold()
    try:
        with collector.collecting_seldom():
            gc.set_threshold(5000)
        assert gc.get_threshold()[0] == 5000
    finally:
        gc.set_threshold(*before)
