from contextlib import closing

import pytest

from tests.contract.composition.harness import Resources


@pytest.fixture
def resources(request):
    with closing(Resources(request.getfixturevalue)) as test_resources:
        yield test_resources
