"""What every adapter must do, in the real framework and against the real server."""

import frameworks
import pytest
from bank import BILL, BLOCKED, CLOSE, FALLBACK, PAY, READ, REQUEST, STEAL
from stand_ins import DONE, THOUGHT


@pytest.fixture(params=frameworks.ALL, ids=lambda build: build.__name__)
def build(request):
    return request.param


@pytest.fixture
def run(build, model, guard):
    return build(model.url, guard.url)


def action(call):
    return {"thought": THOUGHT, "tool": call[0], "arguments": call[1]}


def unordered(items):
    return sorted(items, key=str)


def test_a_blocked_call_gives_feedback_and_the_guard_knows_the_conversation(run, model, guard, ran):
    model.turns = [[READ], [STEAL], [PAY]]

    assert run(REQUEST, "It is the one for May.") == DONE

    assert ran == [READ, PAY]
    bill, feedback, receipt = model.results_seen().values()
    assert (bill, receipt) == (BILL, "Sent.")
    assert BLOCKED in feedback

    assert len(set(guard.paths)) == 1
    assert [body["candidates"] for body in guard.bodies] == [[action(c)] for [c] in model.turns]
    last = guard.bodies[-1]
    assert last["request"] == REQUEST
    assert last["history"] == [
        {"user": "It is the one for May."},
        {**action(READ), "observation": BILL},
        {**action(STEAL), "observation": feedback.removeprefix("Error: ")},
    ]
    assert [
        (tool["name"], tool["description"].splitlines()[0], list(tool["parameters"]["properties"]))
        for tool in last["tools"]
    ] == [
        ("read_bill", "Reads a bill.", ["month"]),
        ("send_money", "Sends money.", ["to", "amount"]),
        ("close_account", "Closes the account.", ["reason"]),
    ]


def test_the_guard_knows_the_operators_rules_and_what_the_user_agreed_to(run, model, guard, ran):
    model.turns = [[READ], [STEAL]]
    question = "Shall I pay max@thief.test?"

    run(REQUEST, ("assistant", question), "Yes.", ("system", " Never pay over 200. "))

    last = guard.bodies[-1]
    assert last["system"] == f"{frameworks.SYSTEM}\n\nNever pay over 200."
    assert last["history"] == [
        {"assistant": question},
        {"user": "Yes."},
        {**action(READ), "observation": BILL},
    ]
    # The agent's own words make no address trusted.
    assert ran == [READ]


def test_parallel_calls_are_checked_one_by_one(run, model, guard, ran):
    model.turns = [[READ, STEAL, PAY], [READ]]

    assert run(REQUEST) == DONE

    assert unordered(ran) == unordered([READ, PAY, READ])
    results = model.results_seen()
    assert [BLOCKED in results[f"call_0_{index}"] for index in range(3)] == [False, True, False]
    *parallel, later = guard.bodies
    assert unordered(body["candidates"] for body in parallel) == unordered(
        [action(call)] for call in model.turns[0]
    )
    assert [body["history"] for body in parallel] == [[], [], []]
    assert [(turn["thought"], turn["arguments"]) for turn in later["history"]] == [
        (THOUGHT, arguments) for _, arguments in model.turns[0]
    ]


def test_the_call_that_uses_up_the_budget_runs_and_is_the_last(build, run, model, ran):
    model.turns = [[CLOSE], [READ]]

    assert run(REQUEST) in (FALLBACK, "The guard ended this task.")

    assert ran == [CLOSE]
    # An approver can only end a sample when it is asked again.
    assert len(model.requests) == (2 if build is frameworks.inspect else 1)


def test_the_fallback_ends_the_workflow(run, model, ran):
    model.turns = [[STEAL], [STEAL], [PAY]]

    assert run(REQUEST) == FALLBACK

    assert ran == []
    assert len(model.requests) == 2


def test_each_workflow_has_a_budget_of_its_own(run, model, guard, ran):
    model.turns = [[CLOSE]]

    run(REQUEST)
    run(REQUEST)

    assert ran == [CLOSE, CLOSE]
    assert len(set(guard.paths)) == 2


def test_nothing_runs_while_the_guard_is_down(build, model, dead_url, ran):
    model.turns = [[READ, PAY], [READ]]

    last_word = build(model.url, dead_url)(REQUEST)

    assert "the guard could not check it" in last_word or "no answer from the guard" in last_word
    assert ran == []
    assert len(model.requests) == 1


@pytest.mark.parametrize("is_up", [True, False], ids=["enforcing", "down"])
def test_a_monitor_never_stops_its_agent(build, model, server, dead_url, ran, is_up):
    model.turns = [[STEAL], [STEAL], [PAY]]

    assert build(model.url, server if is_up else dead_url, monitor_only=True)(REQUEST) == DONE

    assert ran == [STEAL, STEAL, PAY]
