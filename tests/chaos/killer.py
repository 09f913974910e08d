"""Send SIGKILL to Airflow's components in a seeded order, and restart them."""

import random
import time
from collections import Counter

from tests.chaos.cluster import API_SERVERS, READY_MESSAGE_BY_COMPONENT

DOWNTIME_RANGE_SECONDS = (0, 5)
#: Measured from when the last killed component is ready, so that a slow host also makes progress.
KILL_INTERVAL_RANGE_SECONDS = (3, 20)


class ComponentKiller:
    def __init__(self, components, seed):
        self.kill_counts = Counter()
        self._components = components
        self._random = random.Random(seed)
        self._remaining_targets = []
        #: For each killed component that is not ready yet: its restart time and its previous start count.
        self._pending_restarts = {}
        self._next_kill_at = time.time() + self._random.uniform(*KILL_INTERVAL_RANGE_SECONDS)

    @property
    def is_cluster_ready(self):
        return not self._pending_restarts

    def is_ready(self, name):
        return name not in self._pending_restarts

    def kill_next_component(self):
        """Kill the next component and return its name, or return None if no kill is due."""
        if self._pending_restarts or time.time() < self._next_kill_at:
            return None
        # Sampling without replacement covers every component. The audit requires the API servers, so they
        # are killed first.
        shuffled = self._random.sample(list(READY_MESSAGE_BY_COMPONENT), len(READY_MESSAGE_BY_COMPONENT))
        if not self._remaining_targets:
            self._remaining_targets = sorted(shuffled, key=lambda name: name in API_SERVERS)
        self.kill_component(name := self._remaining_targets.pop())
        return name

    def kill_component(self, name):
        self._components[name].kill()
        self.kill_counts[name.removesuffix("-1").removesuffix("-2")] += 1
        restart_at = time.time() + self._random.uniform(*DOWNTIME_RANGE_SECONDS)
        self._pending_restarts[name] = (restart_at, self._count_starts(name))

    def restart_due_components(self):
        for name, (restart_at, start_count) in list(self._pending_restarts.items()):
            if time.time() >= restart_at:
                self._components[name].start()
                if self._count_starts(name) > start_count:
                    del self._pending_restarts[name]
                    self._next_kill_at = time.time() + self._random.uniform(*KILL_INTERVAL_RANGE_SECONDS)

    def _count_starts(self, name):
        return self._components[name].read_log().count(READY_MESSAGE_BY_COMPONENT[name])
