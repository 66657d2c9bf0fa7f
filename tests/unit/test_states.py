"""A job's states, under any order of events."""

import itertools

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from parallel_magics.jobs.state import CAUSES, TRANSITIONS, JobEvent, JobState, Life


class AnyOrderOfEvents(RuleBasedStateMachine):
    """The model is what the driving thread knows; a cause may come from any thread, at any moment."""

    def __init__(self):
        super().__init__()
        self.life, self.started, self.ended, self.causes = Life(), False, None, []

    def on(self, event):
        self.life = self.life.after(event)

    @precondition(lambda self: not self.started and not self.ended)
    @rule()
    def start(self):
        self.on(JobEvent.START)
        self.started = True

    @rule(cause=st.sampled_from(CAUSES))
    def stop(self, cause):
        self.on(cause)
        self.causes += [] if self.ended else [cause]

    @precondition(lambda self: self.started and not self.ended)
    @rule()
    def finish(self):
        self.on(JobEvent.FINISH)
        self.ended, self.causes = JobState.FINISHED, []

    @precondition(lambda self: self.causes and not self.ended)
    @rule()
    def settle(self):
        self.on(JobEvent.SETTLE)
        self.ended = JobState.STOPPED

    @rule()
    def resume(self):
        if not self.ended:
            with pytest.raises(ValueError, match="cannot resume"):
                self.on(JobEvent.RESUME)
        else:
            self.on(JobEvent.RESUME)
            self.started, self.ended, self.causes = False, None, []

    @invariant()
    def the_state_is_the_models(self):
        live = JobState.STOPPING if self.causes else JobState.RUNNING if self.started else JobState.PREPARING
        assert self.life.state is (self.ended or live) and self.life.is_over == bool(self.ended)

    @invariant()
    def the_first_cause_counts(self):
        assert self.life.cause is next(iter(self.causes), None)

    @invariant()
    def users_see_one_word(self):
        words = {JobEvent.FAIL: "failed", JobEvent.CANCEL: "cancelled", None: "finished"}
        assert self.life.word == (words.get(self.life.cause, "stopped") if self.ended else "running")


def test_any_order_of_events_leads_where_the_model_does():
    quick = settings(max_examples=100, stateful_step_count=30, deadline=None, database=None)
    run_state_machine_as_test(seed(1)(AnyOrderOfEvents), settings=quick)


@pytest.mark.parametrize("state", JobState)
def test_from_every_state_a_job_can_be_stopped_and_can_still_finish(state):
    assert set(CAUSES) <= TRANSITIONS[state].keys()
    reached = [state]
    for each in reached:
        reached += set(TRANSITIONS[each].values()) - set(reached)
    assert set(reached) == set(JobState)


def test_an_event_that_the_table_lacks_is_refused():
    refused = [
        (state, event) for state, event in itertools.product(JobState, JobEvent) if event not in TRANSITIONS[state]
    ]
    assert (JobState.PREPARING, JobEvent.FINISH) in refused and (JobState.RUNNING, JobEvent.SETTLE) in refused
    for state, event in refused:
        with pytest.raises(ValueError, match=f"is {state.name.lower()} cannot {event.name.lower()}"):
            Life(state).after(event)
