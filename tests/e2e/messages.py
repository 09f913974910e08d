"""
The product text and the CSS selectors that the end-to-end tests match.

Each text is a literal fragment of the package's source, which ``test_messages.py`` verifies without Airflow.
Public names, such as reason codes, CLI commands and the options of a Required Action, are not listed.
"""

# Task log
#: Directly precedes the title of an approval, also in ``sai_approval_text``.
LOG_APPROVAL_TITLE_LABEL = "Request"
LOG_GROUP_STARVED = "get no worker"
LOG_MACHINE_IN_SESSION = "locked by a session"
#: Directly precedes each progress line.
LOG_PROGRESS_PREFIX = "Sai: "
LOG_QUEUE_POSITION = "Position {position} in the queue"
LOG_QUEUED = " in the queue"
LOG_RESERVATION_EXPIRED = "expired before a worker"
LOG_SUBMISSION_RETRY = "Sending again"
LOG_TRIGGER_FAILED = "The trigger did not finish"
LOG_TURN_REPLAYED = "Replayed"
LOG_WORKER_SHUTDOWN = "The worker is shutting down"

# CLI output
CLI_LOCK_UNREADABLE = "can't be decrypted or parsed"
CLI_QUEUE_HEAD = "next: "
CLI_SESSION_LOCK = "by the session of"

# Connection test
CONNECTION_KEY_REJECTED = "The API key was rejected"

# Required Actions
HITL_APPROVERS_LABEL = "Allowed approvers"
HITL_CLOSED_BY_CLEAR = "Closed: the task was cleared"
HITL_CLOSED_BY_TIMEOUT = "Closed: not answered in time"
HITL_CLOSED_EXTERNALLY = "Closed: answered elsewhere, or no longer needed"
HITL_CLOSED_LABEL = "Closed without an answer"
HITL_CLOSED_PREFIX = "Closed: "
HITL_DENIAL_EFFECT = "stops the turn and fails the task"
HITL_INVALID_RESPONSE_LABEL = "Why the previous answer was rejected"
HITL_INVALID_RESPONSE_SUBJECT = "Answer rejected"
HITL_SCREEN_LINK = "Open the computer's screen"
HITL_TOO_MANY_VALUES = "Question {number} takes only one value."

# Sai page
PAGE_DAG_HIDDEN = "a Dag that you have no access to"
PAGE_DAG_PAUSED = "Its Dag is paused."
PAGE_ENTRIES_HIDDEN = "{count} of them in Dags that you have no access to"
PAGE_EXTERNAL_TURN_NEEDS_INPUT = "The external turn is waiting for a user"
PAGE_MACHINE_FREE = "free"
PAGE_MACHINE_IN_SESSION = "locked by a session"
PAGE_MACHINE_NEEDS_INPUT = "waiting for a user"
PAGE_MACHINE_OFFLINE = "offline"
PAGE_MACHINE_WORKING = "working"
PAGE_RATE_LIMITED = "A rate limit blocks the queue."
PAGE_RATE_LIMITED_CALL = "new sessions"
PAGE_SCREEN_UNAVAILABLE = "The live screen can't be opened"
PAGE_TURN_RELEASED = "Released"
PAGE_TURN_STOPPED = "The turn is stopped."
PAGE_UNKNOWN_COST = "unknown"

# Dag run tab
RUN_COST_DISCLAIMER = "Costs are Sai's estimates"
RUN_TASK_COUNTS = ("failed", "without a turn", "succeeded")
RUN_TASK_UPSTREAM_FAILED = "upstream failed"
RUN_TASK_WORKING = "working"

# Task tab
TAB_INVALID_RESPONSE = "The last answer was rejected"
TAB_LINK_NAME = "Sai turn"
TAB_NO_SCREENSHOT = "There is no screenshot of this step."
TAB_NO_TURN = "This try has no Sai turn"
TAB_NOT_SUBMITTED = "Nothing was sent to Sai"
TAB_QUEUE_POSITION = "Queued for a computer at position {position}"
TAB_SCREENSHOT_ERROR = "The screenshot could not be loaded."
TAB_STALE = "Not up to date"
TAB_TURN_NEEDS_INPUT = "Sai is waiting for a user"
TAB_TURN_RUNNING = "Sai is working"
TAB_TURN_SUCCEEDED = "The turn succeeded"
TAB_TURN_UNVERIFIED = "does not confirm"
TAB_UPSTREAM_FAILED = "An upstream task failed"
TAB_WAITING_FOR_WORKER = "The task is waiting for a worker"
TAB_WORKING_TIME_LABEL = "Duration"
TAB_XCOMS_MODIFIED = "These XComs are invalid"

# The emulator's live screen
SCREEN_CODE_LABEL = "Code from your phone"
SCREEN_LINK_REVOKED = "This link has expired or was revoked."
SCREEN_SIGNED_IN = "You are signed in"

# Selectors
SELECTOR_ACTION_RESULT = "#toast"
SELECTOR_BANNER = ".banner"
SELECTOR_BANNER_DETAILS = ".banner-details"
SELECTOR_MACHINE_TILE = "[data-machine={machine_id}]"
SELECTOR_QUEUE = "#queue"
SELECTOR_SCREEN_MACHINE_ID = "#computer"
