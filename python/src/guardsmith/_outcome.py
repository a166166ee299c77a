"""Turns the four decisions, and every failure, into what an agent's runtime has to do."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ._result import CheckResult, Decision, GuardError

REJECTED = "The guard did not allow this call."
ENDED = "The guard ended this task."
UNCHECKED = "This call was not run, because the guard could not check it. The task ends here."


@dataclass(frozen=True)
class Outcome:
    """What to do with one call.

    If `run`, run it; if not, give the agent `message` as the tool's result.
    If `stop`, then end the workflow, and give the user `message`.
    """

    run: bool
    stop: bool
    message: str
    answer: CheckResult | None = None
    error: GuardError | None = None


def decided(answer: CheckResult) -> Outcome:
    run = answer.decision in (Decision.ALLOW, Decision.ALLOW_AND_STOP)
    stop = answer.decision in (Decision.ALLOW_AND_STOP, Decision.FALLBACK)
    plain = ENDED if stop else "" if run else REJECTED
    return Outcome(run, stop, answer.feedback or plain, answer=answer)


def failed(error: GuardError) -> Outcome:
    # The cause is for the operator: it would only mislead the agent.
    return Outcome(run=False, stop=True, message=UNCHECKED, error=error)


def monitored(outcome: Outcome) -> Outcome:
    return replace(outcome, run=True, stop=False, message="")
