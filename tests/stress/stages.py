"""Random pipelines of operators that do not change a stream's text."""

from reactive_chat import Flux
from reactive_chat import operators as chat
from tests.contract.composition.tables import GENERIC_OPERATORS, OPERATORS

# Every operator of the composition suite, and those that it tests separately because they buffer.
STAGES = {
    **GENERIC_OPERATORS,
    **{name: component.apply for name, component in OPERATORS.items()},
    "on_backpressure_buffer": lambda flux, _: flux.on_backpressure_buffer(1_000),
    "guard_output": lambda flux, _: flux.pipe(chat.guard_output(bool)),
}
# These can hold chunks that memory counts as delivered, or keep the request open after disposal.
DETACHING_STAGES = {
    "cache": lambda flux, _: flux.cache(),
    "buffer_until": lambda flux, _: flux.buffer_until(lambda chunk: chunk.is_finishing).concat_map(
        Flux.from_iterable
    ),
    "delay": lambda flux, _: flux.flat_map_sequential(Flux.just, concurrency=4).delay(0.001),
}


def add_stages(chunks, rng, stages=STAGES, on_stage=lambda name: None):
    """Return `chunks` behind up to two of `stages`, and call `on_stage` with the name of each."""
    for name in rng.choices(list(stages), k=rng.randrange(3)):
        on_stage(name)
        chunks = stages[name](chunks, None)
    return chunks
