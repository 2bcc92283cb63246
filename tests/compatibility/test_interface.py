from tests.compatibility.interface import breaks, parameters, present, released


def test_whatever_was_released_can_still_be_called():
    assert "method Scheduler.lease" in released()
    assert list(breaks(released(), present())) == []


def test_a_removal_a_move_and_a_new_requirement_are_breaks_and_an_addition_is_not():
    def interface(function):
        return {"f": parameters(function)}

    old = interface(lambda a, b=0, *, c=0: None)
    assert list(breaks(old, interface(lambda a=0, b=0, d=0, *, c=0, e=0: None))) == []
    assert list(breaks(old, interface(lambda a, *, b=0, c: None))) == ["f now requires c", "f has lost 1:b"]
    assert list(breaks(old, {})) == ["f is gone"]
