"""--scheduler-cls faulty_scheduler.Scheduler: the engine core sticks once its workers have loaded."""

from holding import hold
from vllm.v1.core.sched import scheduler


class Scheduler(scheduler.Scheduler):
    def __init__(self, *arguments, **options):
        hold("core")
        super().__init__(*arguments, **options)
