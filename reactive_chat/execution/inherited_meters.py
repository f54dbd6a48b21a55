"""The meters that a sub-agent inherits from the run whose tool started it."""

from collections.abc import Iterable, Sequence

from reactive_chat.domain.meter import Meter
from reactive_chat.flux.context import ContextKey, SubscriptionContext

INHERITED_METERS = ContextKey[tuple[Meter, ...]]("inherited_meters", (), is_inherited=True)
"""The meters of the runs whose tool calls enclose the subscription."""
CUSTOM_MODEL_METERS = ContextKey[tuple[Meter, ...]]("custom_model_meters", (), is_inherited=True)
"""The meters of an enclosing custom model. They count its output, so only its sub-agents inherit them."""


class RunMeter(Meter):
    """A meter that an advisor creates for each run."""

    def get_target(self) -> object:
        """What it reports to. An inherited meter is skipped if the sub-agent has one with an equal target."""
        return self

    def get_sub_agent_meter(self) -> Meter | None:
        """Called inside a tool call. Return the meter for the requests that the tool sends, if any."""
        return self


def exclude_duplicates(inherited: Iterable[Meter], own: Sequence[Meter]) -> list[Meter]:
    """Return one meter of `inherited` for each target that no meter of `own` has."""
    targets, meters = list(map(_get_target, own)), []
    for meter in inherited:
        if (target := _get_target(meter)) not in targets:
            targets.append(target)
            meters.append(meter)
    return meters


def inherit_meters(context: SubscriptionContext, own: Sequence[Meter]) -> SubscriptionContext:
    """Return the context inside a tool call, whose run has the meters `own`."""
    inherited = (*context.get(INHERITED_METERS), *context.get(CUSTOM_MODEL_METERS))
    meters = (*own, *exclude_duplicates(inherited, own))
    converted = (m.get_sub_agent_meter() if isinstance(m, RunMeter) else m for m in meters)
    meters = tuple(meter for meter in converted if meter is not None)
    return context.put(INHERITED_METERS, meters).put(CUSTOM_MODEL_METERS, ())


def suspend_meters(context: SubscriptionContext, meters: Sequence[Meter]) -> SubscriptionContext:
    """Return the context inside a custom model's request, which has `meters`."""
    # Not every meter: a concurrency limit's permit is held by that request while its tools run.
    own = (meter for meter in meters if isinstance(meter, RunMeter))
    suspended = (*context.get(CUSTOM_MODEL_METERS), *context.get(INHERITED_METERS), *own)
    return context.put(INHERITED_METERS, ()).put(CUSTOM_MODEL_METERS, suspended)


def _get_target(meter: Meter) -> object:
    return meter.get_target() if isinstance(meter, RunMeter) else meter
