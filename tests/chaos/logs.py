"""Collect every line that Airflow logs."""

from collections import defaultdict


class LogCollector:
    """Reads the log files during the run, because each deferral overwrites the previous trigger log."""

    def __init__(self, root):
        self._root = root
        self._mtime_by_path = {}
        self._lines_by_path = defaultdict(set)

    def read_task_logs(self):
        for path in self._root.glob("logs/dag_id=*/**/*.log"):
            self._read_if_modified(path)

    def dump_texts(self):
        """Return the collected task log lines and the components' log lines, by location."""
        for path in self._root.rglob("*.log"):
            self._read_if_modified(path)
        return {
            f"log {path.relative_to(self._root)}": list(lines) for path, lines in self._lines_by_path.items()
        }

    def _read_if_modified(self, path):
        mtime = path.stat().st_mtime_ns
        if self._mtime_by_path.get(path) != mtime:
            self._mtime_by_path[path] = mtime
            self._lines_by_path[path].update(path.read_text(errors="replace").splitlines(keepends=True))
