"""Recorded provider responses aggregate to their expected values, however the bytes are chunked."""

import pytest

from reactive_chat import ChatError, ChatResponse
from tests.support.recordings import aggregate_or_error, load_cases, split_randomly

pytestmark = pytest.mark.parametrize("case", load_cases())


def test_recording_over_a_socket_satisfies_the_stream_contract(case, server):
    model = case.create_mock_model(server)
    case.check(aggregate_or_error(model.stream("Hi")))
    if "error" in case.expected:
        with pytest.raises(ChatError) as caught:
            model.call("Hi")
        return case.check(caught.value)
    response = model.call("Hi", raw=True)
    case.check(response)
    assert ChatResponse.from_json(response.to_json()) == response

    *deltas, finishing, terminal = model.stream("Hi")
    assert all(chunk.result for chunk in deltas)
    assert not any(g.metadata.finish_reason for chunk in deltas for g in chunk.generations)
    assert len(finishing.generations) == len(response.generations)
    assert all(generation.metadata.finish_reason for generation in finishing.generations)
    assert finishing.metadata.usage == response.metadata.usage
    assert terminal.result is None and terminal.metadata == finishing.metadata


@pytest.mark.parametrize("max_chunk_size", [1, 40, 3000])
def test_recording_decodes_at_any_chunk_boundary(case, max_chunk_size):
    case.check(
        aggregate_or_error(
            case.create_chunked_model(split_randomly(case.body, max_chunk_size, seed=case.path.stem)).stream(
                "Hi"
            )
        )
    )
