"""Puts a cache group's attention plan into the input buffer, and sizes the grids that run it."""

import numpy as np

from p2pkv.ops.attention_plan import NUM_TASK_COLUMNS, AttentionPlanner, PlannedChunks, PlanSizes
from p2pkv.ops.metadata import DevicePlan, WorkList
from p2pkv.runner.host import InputBuffer
from p2pkv.runner.inputs import BatchShape, max_tokens_per_step
from p2pkv.scheduling.config import SchedulerConfig

# A graph for steps with chunks launches about this many merges. Most such steps have few, and a program that
# finds nothing to do still takes time.
GRAPH_MERGE_GRID = 64


class AttentionPlanInputs:
    """Owns the plan's arrays in the input buffer, and remembers the sizes of the last plan."""

    def __init__(self, planner: AttentionPlanner, config: SchedulerConfig, buffer: InputBuffer) -> None:
        self._planner = planner
        self._max_num_seqs = config.max_num_seqs
        self._sizes = PlanSizes(0, 0, 0, 0, 0)
        self._num_tokens = 0
        max_tokens = max_tokens_per_step(config)
        most = planner.max_sizes(max_tokens, config.max_num_seqs)
        self._narrow_tasks = buffer.add_array(most.num_narrow_tasks, NUM_TASK_COLUMNS)
        self._wide_tasks = buffer.add_array(most.num_wide_tasks, NUM_TASK_COLUMNS)
        self._entries = buffer.add_array(most.num_entries, 2)
        self._merges = buffer.add_array(max_tokens, 3)
        self._num_narrow_tasks = buffer.add_array(1)
        self._num_wide_tasks = buffer.add_array(1)
        self._num_merges = buffer.add_array(1)

    @property
    def has_wide_tasks(self) -> bool:
        return self._sizes.num_wide_tasks > 0

    def load(self, chunks: PlannedChunks) -> None:
        plan = self._planner.plan(chunks)
        sizes = plan.sizes
        self._sizes = sizes
        self._num_tokens = sum(chunks.lengths)
        self._narrow_tasks.write(plan.narrow_tasks)
        self._wide_tasks.write(plan.wide_tasks)
        self._entries.write(plan.entries)
        self._merges.write(plan.merges)
        self._num_narrow_tasks.on_host[0] = sizes.num_narrow_tasks
        self._num_wide_tasks.on_host[0] = sizes.num_wide_tasks
        self._num_merges.on_host[0] = sizes.num_merges

    def pad(self, graph_size: int) -> None:
        """Each token of padding becomes a merge of no partial results."""
        stop = self._sizes.num_merges + graph_size - self._num_tokens
        padding = self._merges.on_host[self._sizes.num_merges : stop]
        padding[:, 0] = np.arange(self._num_tokens, graph_size)
        padding[:, 1:] = 0
        self._num_merges.on_host[0] = stop

    def on_device(self, shape: BatchShape) -> DevicePlan:
        sizes = self._graph_sizes(shape) if shape.is_for_graph else self._sizes
        return DevicePlan(
            narrow_tasks=WorkList(
                self._narrow_tasks.on_device, self._num_narrow_tasks.on_device, sizes.num_narrow_tasks
            ),
            wide_tasks=WorkList(
                self._wide_tasks.on_device, self._num_wide_tasks.on_device, sizes.num_wide_tasks
            ),
            merges=WorkList(self._merges.on_device, self._num_merges.on_device, sizes.num_merges),
            entries=self._entries.on_device,
            num_partials=sizes.num_partials,
            tokens_per_wide_task=self._planner.tokens_per_wide_task,
        )

    def _graph_sizes(self, shape: BatchShape) -> PlanSizes:
        """The partial results get room for any step. The grids fit the usual one."""
        planner = self._planner
        most = planner.max_sizes(shape.num_tokens, self._max_num_seqs)
        if not shape.num_prefills:
            return most._replace(
                num_wide_tasks=0,
                num_merges=min(shape.num_tokens, planner.narrow_wave),
                num_partials=most.num_narrow_tasks,
            )
        num_tiles = -(-shape.num_tokens // planner.tokens_per_wide_task)
        return most._replace(
            num_narrow_tasks=planner.narrow_wave * 3 // 2,  # an H100 has room for half a wave more
            num_wide_tasks=max(planner.wide_wave, num_tiles + shape.num_prefills),
            num_merges=min(shape.num_tokens, GRAPH_MERGE_GRID),
        )
