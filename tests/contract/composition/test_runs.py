"""A durable run has the effects of a direct subscription, through every wrapper and boundary."""

from reactive_chat.runs import RunManager
from tests.contract.composition.harness import Run, Stack, get_plain_outcome, parametrize_stacks
from tests.contract.composition.tables import COMPONENTS

FEATURES = ("telemetry", "meter", "budget", "memory", "tools")
NAMES = [name for name, part in COMPONENTS.items() if part.position not in ("text", "gui")]
STACKS = [
    Stack(components, FEATURES, consumer, ending)
    for ending in ("completion", "error", "stop_when")
    for components, consumer in [
        ((), "for"),
        ((), "async_for"),
        *[((name,), ("for", "async_for")[index % 2]) for index, name in enumerate(NAMES)],
    ]
]


class DurableRun(Run):
    def build_chunk_stream(self):
        self.manager = RunManager(self.store)
        self.run_id = self.manager.start(super().build_chunk_stream())
        return self.manager.attach(self.run_id).map(lambda event: event.chunk)

    def end_with_subject(self):
        self.on_end_marker = lambda: self.manager.stop(self.run_id)


@parametrize_stacks(stack for stack in STACKS if stack.is_comparable())
def test_a_run_equals_a_direct_subscription(stack, resources):
    assert DurableRun(stack, resources).execute().get_outcome() == get_plain_outcome(stack, resources)
