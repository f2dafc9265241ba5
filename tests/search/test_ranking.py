from autoprec import Recipe
from autoprec.jobs.results import Performance
from autoprec.search.candidate import Candidate, State
from autoprec.search.ranking import best


def candidate(mode, speedup, interval=None, memory=100, fits=True, **state):
    performance = Performance(
        speed_source="measured",
        step_ms=10 / speedup,
        speedup=speedup,
        speedup_interval=interval,
        memory_bytes=memory,
        memory_source="counted",
        reduced_share=1,
        fits=fits,
    )
    return Candidate(Recipe(precision=mode), performance=performance, **state)


def winner(*candidates, objective="speed"):
    return best(candidates, objective).mode


def test_fp32_wins_unless_it_is_clearly_beaten():
    fp32 = candidate("fp32", 1.0)
    assert winner(fp32, candidate("bf16-mixed", 1.04)) == "fp32"
    assert winner(fp32, candidate("bf16-mixed", 1.2, (0.95, 1.5))) == "fp32"
    assert winner(fp32, candidate("bf16-mixed", 1.2, (1.1, 1.3))) == "bf16-mixed"


def test_a_switch_in_fp32_needs_only_a_gain_that_timing_shows():
    def fused(interval, **state):
        found = candidate("fp32", 1.04, interval, **state)
        found.in_trials = found.start.switched("fused_optimizer")
        return found

    fp32, bf16, clear = candidate("fp32", 1.0), candidate("bf16-mixed", 1.04), fused((1.03, 1.05))
    assert best([fp32, bf16, clear], "speed") is clear
    assert best([fp32, clear], "memory") is fp32
    for doubtful in (fused((0.99, 1.09)), fused(None), fused((1.03, 1.05), state=State.FAILED)):
        assert best([fp32, bf16, doubtful], "speed") is fp32
    assert winner(fp32, clear, candidate("bf16-mixed", 1.2)) == "bf16-mixed"


def test_within_noise_the_fewest_changes_win_then_the_mildest_mode():
    assert (
        winner(candidate("bf16-mixed", 2.0, changes=1), candidate("fp16-true", 1.95)) == "fp16-true"
    )
    assert winner(candidate("fp16-true", 2.0), candidate("bf16-mixed", 1.95)) == "bf16-mixed"


def test_the_memory_objective_ignores_speed():
    modes = [candidate("fp32", 1.0), candidate("bf16-true", 0.2, memory=50)]
    assert winner(*modes, objective="memory") == "bf16-true"


def test_a_mode_that_does_not_fit_loses_to_one_that_does():
    assert winner(candidate("fp32", 1.0, fits=False), candidate("fp16-mixed", 0.9)) == "fp16-mixed"


def test_modes_that_were_given_up_are_out():
    assert best([candidate("fp16-mixed", 3.0, state=State.GIVEN_UP)], "speed") is None


def test_a_tie_does_not_send_a_script_back_to_a_slower_fp32():
    fp32, own = candidate("fp32", 1.0), candidate("bf16-mixed", 1.04, is_today=True)
    assert best([fp32, own], "speed") is own
    assert best([fp32, candidate("bf16-mixed", 0.98, is_today=True)], "speed") is fp32
    own.state = State.FAILED
    assert best([fp32, own], "speed") is fp32
