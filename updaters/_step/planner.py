"""The plans of all of an updater's optimizers."""

from itertools import zip_longest

from .._base.tensors import HALF, overlapping
from .._gradients.scaled import Group, Groups
from .._weights.parameters import Parameters
from .plan import Plan, StepOptions
from .stepper import Stepper


class Planner:
    """Keeps a plan for each optimizer, and makes a new one when it no longer holds. A copy starts anew."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.plans, self._version = parameters, list[Plan](), -1

    def __reduce__(self) -> tuple[type, tuple[Parameters]]:
        return type(self), (self.parameters,)

    def steppers(self, options: StepOptions) -> list[Stepper]:
        """One for each optimizer, ready for this update's gradients."""
        parameters = self.parameters
        if not self.plans or not all(plan.still_holds(options) for plan in self.plans):
            parameters.refresh()
            self.plans = [
                plan if plan and plan.still_holds(options) else Plan(optimizer, parameters, options)
                for optimizer, plan in zip_longest(parameters.optimizers, self.plans)
            ]
        self._version = parameters.version
        return [plan.stepper() for plan in self.plans]

    def plan_again(self, index: int, stepper: Stepper, after_user_code: bool) -> Stepper:
        """The stepper to use in the place of one whose gradients were divided, or exposed to the user's code."""
        if index >= len(self.plans) or (plan := self.plans[index]).last is not stepper:  # It has no plan.
            return stepper
        plan.release()
        if after_user_code:
            self.parameters.refresh()
            self.parameters.masters.start_anew()
            if not plan.still_holds(plan.options):
                plan = self.plans[index] = Plan(stepper.optimizer, self.parameters, plan.options)
        return plan.stepper(again=True)

    def expected(self, options: StepOptions) -> list[Plan]:
        """New plans, which are not kept. This works before the storages are attached."""
        return [Plan(optimizer, self.parameters, options) for optimizer in self.parameters.optimizers]

    def checked_gradients(self) -> Groups | None:
        """All gradients, sorted for their norm, if the guards of the last update's steppers vouch for them.

        That spares the norm a look of its own at each gradient. Nothing may replace one between here and the step.
        """
        if not self.plans or self._version != self.parameters.version:
            return None
        groups: Groups = {}
        written = False  # Half gradients that have a float32 sum are copied before anything writes to them.
        for plan in self.plans:
            if (batches := plan.last.checked_rows()) is None or any(x.key.sharded or x.key.empty for x in batches):
                self.release()
                return None
            for rows in batches:
                grads, first = rows.tensors["grad"], rows.storages[0]
                written = written or grads[0].dtype not in HALF or first.grad_owner is first.param
                group = groups.setdefault((grads[0].device, grads[0].dtype, 1), Group([], [], [], []))
                group.storages.extend(rows.storages)
                group.tensors.extend(grads)
                if rows.addresses:
                    group.sizes.extend(rows.sizes)
                    group.addresses.extend(rows.addresses["grad"])
        if written and any(overlapping(group.tensors) for group in groups.values()):
            self.release()
            return None
        return groups

    def release(self) -> None:
        """Let go of an update's gradients and state."""
        for plan in self.plans:
            plan.release()

    def require_kernels(self, options: StepOptions) -> None:
        for plan in self.expected(options):
            if plan.obstacle:
                raise ValueError(plan.refusal(plan.obstacle))
