"""Merged options behave as options from the constructor do."""

import gc
import weakref

from reactive_chat import ChatOptions, Meter, Timeouts
from reactive_chat.domain.frozen import freeze


def test_meter_that_references_its_options_is_collected():
    meter = Meter()
    meter.options = ChatOptions().merge(meters=[meter]).merge(seed=1)
    reference = weakref.ref(meter)
    del meter
    gc.collect()
    assert reference() is None


def test_frozen_mapping_is_converted_to_the_type_of_its_option():
    assert ChatOptions().merge(timeouts=freeze({"total": 3})).timeouts == Timeouts(total=3)
