"""Compaction is transparent to each wrapper and boundary, and leaves the turn's outcome unchanged."""

import json

from reactive_chat import advisors
from reactive_chat.testing import FakeChatModel
from tests.contract.composition.harness import (
    Run,
    Stack,
    get_plain_outcome,
    parametrize_stacks,
    select_consumer,
)
from tests.contract.composition.tables import COMPONENTS, CONSUMERS, ENDINGS

FEATURES = ("telemetry", "meter", "budget", "memory", "tools")
STACKS = [
    *(select_consumer(Stack((name,), FEATURES), index) for index, name in enumerate(COMPONENTS)),
    *(select_consumer(Stack((), FEATURES, ending=ending)) for ending in ENDINGS),
    *(Stack((), FEATURES, consumer) for consumer in CONSUMERS),
]


@parametrize_stacks(stack for stack in STACKS if stack and stack.is_comparable())
def test_compaction_adds_one_metered_request_and_changes_only_the_prompt(stack, resources):
    run, summarizer = Run(stack, resources), FakeChatModel("A greeting.", name="summarizer")
    # Outermost, so that the summary's request passes through every other advisor.
    compacting = advisors.memory(
        run.store, max_messages=2, compact_with=run.apply_components("model", summarizer)
    )
    run.advisors = [compacting, *run.advisors[: FEATURES.index("memory")]]
    actual, expected = run.execute().get_outcome(), get_plain_outcome(stack, resources)
    for key in ("error", "text", "executions", "history"):
        assert actual[key] == expected[key], key
    summary_count = sum(record.model == "summarizer" for record in run.meter_records)
    assert summary_count == len(summarizer.prompts) == len(run.conversation_ids)
    assert len(run.meter_records) == summary_count + len(expected["meter_records"])
    assert json.loads(run.store.read_records("first", None)[0])["summary"]["text"] == "A greeting."
