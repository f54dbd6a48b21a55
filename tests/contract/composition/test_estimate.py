"""Through every wrapper and boundary, `estimate()` counts the first request and has no effect."""

from reactive_chat import batch
from tests.contract.composition.backends import ALL_BACKENDS
from tests.contract.composition.harness import Run, Stack, call_with_timeout, parametrize_stacks
from tests.contract.composition.tables import COMPONENTS

FEATURES = ("telemetry", "meter", "budget", "memory", "tools", "redact")


@parametrize_stacks(Stack((name,), FEATURES, consumer="batch") for name in COMPONENTS)
def test_an_estimate_has_no_effect(stack, resources, caplog):
    run, path = Run(stack, resources), resources.create_path()
    with ALL_BACKENDS[stack.backend](run) as (model, run.get_requests):
        run.model = run.apply_components("model", model)
        outcome = run.get_outcome()
        estimate = call_with_timeout(batch([0], lambda _: run.build_text_stream(), checkpoint=path).estimate)
        assert (estimate.request_count, estimate.errors) == (1 + ("hedge" in stack.components), {})
        assert run.get_outcome() == outcome
    assert (run.executions, run.chunks, caplog.text) == ([], [], "")
    assert not path.exists()
