"""Prometheus metrics. None is labelled by token or by anything that a client wrote."""

from prometheus_client import Counter, Gauge, Histogram

CALLS = Counter("lsqfront_calls", "Finished calls.", ["method", "code"])
CALL_SECONDS = Histogram(
    "lsqfront_call_seconds",
    "Time from the start of a call to its end.",
    ["method"],
    buckets=(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000),
)
SOLUTIONS = Counter("lsqfront_solutions", "Solutions computed, counting each point of a sweep.")
JOBS_WAITING = Gauge("lsqfront_jobs_waiting", "Jobs that wait for a worker.")
JOBS_RUNNING = Gauge("lsqfront_jobs_running", "Jobs that hold a worker.")
PAUSES = Counter("lsqfront_pauses", "Jobs that gave up their worker, and queued again.")
PREEMPTIONS = Counter("lsqfront_preemptions", "Those of them that lost work, for a token's share.")
RETRIES = Counter("lsqfront_retries", "Jobs whose worker died.")
WORKER_RESTARTS = Counter("lsqfront_worker_restarts", "Workers replaced after a crash or cancel.")
UPLOADED_BYTES = Counter("lsqfront_uploaded_bytes", "Bytes received by Upload.")
FETCHED_BYTES = Counter("lsqfront_fetched_bytes", "Bytes of uploads sent on to workers.")
STORED_BYTES = Gauge("lsqfront_stored_bytes", "Bytes of uploads in memory.")
