"""
Kill Airflow's components at random under load, then audit the turns. ``make chaos ARGS=--help`` lists the
options.

Tasks      Batches of 41, defined in ``workload.py``: deferred and blocking tasks, tasks with idempotency keys
           or in sessions, and tasks that fail, time out or are stopped during their turn. Each has 20
           retries. A task that has not finished after 30 minutes counts as lost.
Approvals  Tasks with idempotency keys have an approval that is approved, denied in Airflow, denied
           externally, or expires. After those tasks have finished, another Dag run replays each key.
Files      Three tasks per batch download a file. For one of them, an external turn then overwrites the path.
Machines   Two accounts with 8 machines each. One account queues a message for a busy machine, and the other
           returns HTTP 409. External turns start at random, and behind the turn of each task to be stopped.
Kills      A worker, a triggerer, the scheduler or an API server (REST or Execution API) receives SIGKILL with
           its child processes, and restarts within 5 s. The next kill follows 3 to 20 s after it is ready.
           Airflow's timeouts for detecting dead components are reduced to a minute or less.
Stops      A task is cleared, marked failed, marked successful, or deleted with its run. In half of the cases,
           its worker or both triggerers are killed first.
Pauses     A Dag is paused for 20 to 50 s, every 40 to 100 s.
Faults     20% of requests get an HTTP 500, 503 or 429, a gateway's HTML page, a connection reset, a lost or
           truncated response, or a hang.
Seed       The seed determines the kills, durations and faults; timing determines what they affect. With an
           even seed no task is marked, because marking calls listeners: orphaned turns then result only from
           clears, timeouts and runs deleted in the database. By default, seeds 1 and 2 run consecutively.

``audit.py`` defines the twelve violation counts, and ``test_audit.py`` shows that each can be non-zero. A run
also fails if one of the events above never occurred, or if a location that could hold a secret is unreadable.
"""
