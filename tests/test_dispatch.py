from torch import nn

from deepseed_callbacks.dispatch import DispatchMeter
from tests.support import FakeClock


def test_a_hooks_cost_is_what_it_adds_to_a_call_and_a_pause_does_not_move_it(monkeypatch):
    clock, pauses = FakeClock(), iter([0, 0, 0, 1000])
    monkeypatch.setattr(
        nn.Identity, "forward", lambda self, _: clock.sleep(3 + 7 * len(self._forward_hooks) + next(pauses, 0))
    )
    meter = DispatchMeter(clock)
    assert [meter.measure() for _ in range(40)] == [0] * 5 + [7] * 35


def test_a_users_global_hook_never_sees_the_meters_modules():
    seen, meter = [], DispatchMeter(FakeClock())
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        assert [meter.measure() for _ in range(20)] == [0] * 20
    assert seen == []
