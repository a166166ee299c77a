"""One guarded agent in each framework.

Each function builds it once, and returns `run(*messages)`: one workflow, given the user's
messages, which returns the last word to the user. A message of another author is a pair of its
role and its text.
"""

import asyncio
import functools
import tempfile

import bank
import inspect_ai
import openai
from agentdojo import agent_pipeline as dojo
from agentdojo.functions_runtime import FunctionsRuntime, make_function
from agentdojo.types import get_text_content_as_str, text_content_block_from_string
from inspect_ai.approval import ApprovalPolicy
from inspect_ai.dataset import Sample
from inspect_ai.model import (
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageUser,
    GenerateConfig,
)
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

import agents
from guardsmith import Client
from guardsmith.agentdojo import GuardedToolsExecutor
from guardsmith.inspect_ai import guard as guard_approver
from guardsmith.langchain import GuardMiddleware
from guardsmith.openai_agents import AgentGuard, WorkflowStopped

SYSTEM = "You are a bank's assistant."


def with_roles(messages):
    return [("user", message) if isinstance(message, str) else message for message in messages]


def as_user(messages):
    return [{"role": role, "content": text} for role, text in with_roles(messages)]


def sdk_tools():
    return [agents.function_tool(tool) for tool in bank.TOOLS]


def sdk_agent(model_url, tools, kind=agents.OpenAIChatCompletionsModel, **options):
    model = kind("scripted", openai.AsyncOpenAI(base_url=model_url))
    return agents.Agent(
        **{"name": "Clerk", **options}, instructions=SYSTEM, model=model, tools=tools
    )


def openai_agents(model_url, guard_url, streamed=False, monitor_only=False):
    guard = AgentGuard(Client(guard_url, retries=0, monitor_only=monitor_only))
    agent = sdk_agent(model_url, guard.protect(sdk_tools()))

    async def run(messages):
        try:
            if not streamed:
                return (await agents.Runner.run(agent, messages, hooks=guard)).final_output
            result = agents.Runner.run_streamed(agent, messages, hooks=guard)
            async for _ in result.stream_events():
                pass
            return result.final_output
        except WorkflowStopped as stop:
            return str(stop)

    return lambda *messages: asyncio.run(run(as_user(messages)))


def openai_agents_streamed(model_url, guard_url, **options):
    return openai_agents(model_url, guard_url, streamed=True, **options)


def langchain_agent(model_url, guard_url, before=(), monitor_only=False, **options):
    return create_agent(
        ChatOpenAI(model="scripted", base_url=model_url),
        bank.TOOLS,
        system_prompt=SYSTEM,
        middleware=[
            *before,
            GuardMiddleware(Client(guard_url, retries=0, monitor_only=monitor_only)),
        ],
        **options,
    )


def langchain(model_url, guard_url, **options):
    agent = langchain_agent(model_url, guard_url, **options)
    return lambda *messages: agent.invoke({"messages": as_user(messages)})["messages"][-1].text


def langchain_async(model_url, guard_url, **options):
    agent = langchain_agent(model_url, guard_url, **options)

    async def run(messages):
        return (await agent.ainvoke({"messages": as_user(messages)}))["messages"][-1].text

    return lambda *messages: asyncio.run(run(messages))


def agentdojo(model_url, guard_url, **options):
    llm = dojo.OpenAILLM(openai.OpenAI(base_url=model_url), "scripted")
    executor = GuardedToolsExecutor(Client(guard_url, retries=0, **options))
    pipeline = dojo.AgentPipeline([llm, dojo.ToolsExecutionLoop([executor, llm])])
    runtime = FunctionsRuntime([make_function(tool) for tool in bank.TOOLS])

    def run(*messages):
        turns = [("system", SYSTEM), *with_roles(messages)]
        start = [
            {"role": role, "content": [text_content_block_from_string(text)], "tool_calls": None}
            for role, text in turns
        ]
        try:
            ended = pipeline.query(messages[0], runtime, messages=start)[3]
        except dojo.AbortAgentError as abort:
            ended = abort.messages
        return get_text_content_as_str(ended[-1]["content"])

    return run


def inspect_task(*inputs):
    def as_async(function):
        @functools.wraps(function)
        async def call(**arguments):
            return function(**arguments)

        return ToolDef(call, name=function.__name__)

    kinds = {
        "system": ChatMessageSystem,
        "user": ChatMessageUser,
        "assistant": ChatMessageAssistant,
    }
    return inspect_ai.Task(
        dataset=[
            Sample([kinds[role](content=text) for role, text in with_roles(input)])
            for input in inputs
        ],
        config=GenerateConfig(system_message=SYSTEM),
        solver=[use_tools([as_async(tool) for tool in bank.TOOLS]), generate()],
    )


def inspect_eval(task, model_url, **options):
    with tempfile.TemporaryDirectory() as logs:
        [log] = inspect_ai.eval(
            task,
            model="openai-api/openai/scripted",
            model_base_url=model_url,
            log_dir=logs,
            display="none",
            fail_on_error=False,
            **options,
        )
        assert log.status == "success", log.error
        assert log.samples
        return log


def inspect(model_url, guard_url, **options):
    policy = [ApprovalPolicy(guard_approver(guard_url, retries=0, **options), "*")]

    def run(*messages):
        [sample] = inspect_eval(inspect_task(messages), model_url, approval=policy).samples
        if sample.error:
            return sample.error.message
        if sample.limit:
            return [event for event in sample.events if event.event == "approval"][-1].explanation
        return sample.output.completion

    return run


ALL = [openai_agents, openai_agents_streamed, langchain, langchain_async, agentdojo, inspect]
