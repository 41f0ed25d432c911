from types import SimpleNamespace

from tpufit.training import epoch_display


def test_a_save_is_left_out_of_the_speed_and_the_time_left(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(epoch_display, "time", SimpleNamespace(monotonic=lambda: clock.now))
    display = epoch_display.EpochDisplay(epoch=0, epochs=2, steps=10, done=0, batch_size=32)
    with display.paused():
        clock.now += 60
    clock.now += 5
    display.show(10, {})
    display.summarise({"loss": 0.5})
    assert "Epoch 1/2: loss 0.5, 64 examples/s, 5.0 s left" in capsys.readouterr().err
